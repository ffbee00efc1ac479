"""What using a model does to the process around it. Most tests need a fresh interpreter."""

import os
import subprocess
import sys
from textwrap import dedent
from types import SimpleNamespace

from loopwright.models import litellm_setup
from tests.support.provider import Fault, Say

# Anything but loopback is noted and refused, before it leaves the machine.
PRELUDE = """
import asyncio, gc, logging, os, sys
gc.set_threshold(200_000)  # or it goes over an SDK many times while that is imported
contacted = []

def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        contacted.append(host.decode() if isinstance(host, bytes) else host)
        if contacted[-1] != "127.0.0.1":
            raise OSError("this test stays on loopback")

sys.addaudithook(watch)
url = sys.argv[1]
"""


def run(code, fake, folder):
    """Run a program that must succeed in silence, with resource warnings on."""
    prefixes = ("LITELLM_", "OPENAI_", "ANTHROPIC_")
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes) and not name.lower().endswith("_proxy")
    }
    done = subprocess.run(
        [sys.executable, "-W", "always::ResourceWarning", "-c", PRELUDE + dedent(code), fake.url],
        cwd=folder,
        env=env,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), done.stdout + done.stderr


def fail_on_request(body):
    if "Fail" in str(body["messages"]):
        return Fault(401)
    return Say("Hello there.", usage=None)  # so that litellm counts tokens itself


def test_a_scripted_flow_loads_no_sdk_and_contacts_nobody(fake, tmp_path):
    code = """
        from loopwright import CycleFlow, LLMAgent
        from loopwright.models import OpenAIModel
        from loopwright.testing import ScriptedModel, override_model

        agent = LLMAgent(model=["openai/gpt-4o", OpenAIModel("gpt-4o")])
        with override_model(ScriptedModel(["One", "Two"])):
            assert CycleFlow([agent], cycles=2).call_sync("Hi").output == "Two"
        assert not {"litellm", "openai", "tenacity"} & sys.modules.keys()
        assert contacted == []
    """
    run(code, fake, tmp_path)


def test_a_named_model_needs_no_sdk(fake, tmp_path):
    code = """
        from loopwright import LLMAgent

        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="a-key")
        os.environ.update(GROQ_API_BASE=url, GROQ_API_KEY="a-key")
        for name in "openai/gpt-4o", "groq/openai/gpt-oss-120b":
            assert LLMAgent(model=name).call_sync("Hi").usage.cost > 0
        assert not {"litellm", "openai"} & sys.modules.keys()
    """
    run(code, fake, tmp_path)


def test_many_event_loops_leave_no_connection_open(fake, tmp_path):
    code = """
        import trio
        from loopwright import LLMAgent
        from loopwright.models import OpenAIModel

        agent = LLMAgent(model=OpenAIModel("gpt-4o", base_url=url))

        async def twice():
            assert (await agent.call("Hi")).usage.cost > 0
            await agent.call("Hi", on_event=lambda event: None)

        gc.disable()  # connections must close without its help
        descriptors = []
        for _ in range(4):
            asyncio.run(twice())
            trio.run(twice)
            descriptors.append(len(os.listdir("/dev/fd")))
        gc.collect()
        assert len(set(descriptors)) == 1, descriptors
        assert "litellm" not in sys.modules
    """
    run(code, fake, tmp_path)
    assert fake.count == 16


def test_call_sync_survives_a_fork_and_ctrl_c_and_closes_its_connection_at_exit(fake, tmp_path):
    fake.script = lambda body: Say("Never ends", after=1) if "Hang" in str(body) else "Hello"
    code = """
        import signal, warnings
        from loopwright import LLMAgent
        from loopwright.models import OpenAIModel

        warnings.filterwarnings("ignore", ".*multi-threaded")  # what Python says of any fork
        agent = LLMAgent(model=OpenAIModel("gpt-4o", base_url=url, timeout=30, attempts=1))
        agent.call_sync("Hi")
        gc.freeze()
        if not (child := os.fork()):
            # A child's copies of its parent's connections are not its own to close.
            warnings.simplefilter("ignore", ResourceWarning)
            sys.exit(agent.call_sync("Hi").output != "Hello")
        assert os.waitpid(child, 0)[1] == 0

        def interrupt(event):
            if event.type == "text_delta":
                signal.raise_signal(signal.SIGINT)

        try:
            agent.call_sync("Hang", on_event=interrupt)
        except KeyboardInterrupt:
            assert agent.call_sync("Hi").output == "Hello"
        gc.unfreeze()
    """
    run(code, fake, tmp_path)
    # The parent's first connection, the child's own, and one to replace that which Ctrl-C closed.
    assert (fake.count, fake.hung_up, fake.accepted) == (4, 1, 3)


def test_litellm_is_quiet_offline_leaves_the_process_alone_and_survives_a_fork(fake, tmp_path):
    fake.script = fail_on_request
    (tmp_path / ".env").write_text("FROM_DOT_ENV=1\n")
    code = """
        import threading, trio, warnings, weakref
        from loopwright import ConfigError, LLMAgent
        from loopwright.core.runtime.background import start_in_background
        from loopwright.models import LiteLLMModel, ModelError
        from loopwright.models.background import inside

        root, importers = logging.getLogger(), set()
        root.setLevel("INFO")
        root.addHandler(logging.NullHandler())
        sys.addaudithook(
            lambda event, args: event == "import"
            and args[0].startswith("litellm")
            and importers.add(threading.current_thread())
        )
        thresholds = set()
        sys.addaudithook(
            lambda event, args: event == "import"
            and args[0] == "litellm.main"
            and thresholds.add(gc.get_threshold()[0])
        )
        os.environ["TIKTOKEN_CACHE_DIR"] = os.getcwd()
        before = dict(os.environ)
        gpt = LiteLLMModel("openai/gpt-4o", api_base=url, api_key="none")
        claude = LiteLLMModel("anthropic/claude-sonnet-4-5", api_base=url[:-3], api_key="none")

        agent = LLMAgent(model=LiteLLMModel("openai/gpt-4o", api_base=url, timeout=30, attempts=1))
        first_run = weakref.ref(agent.call_sync("Hi"))
        gc.collect()
        assert first_run() is None

        async def use():
            for model in gpt, claude, "no-such-model":
                try:
                    await LLMAgent(model=model).call("Hi")
                    await LLMAgent(model=model).call("Hi", on_event=lambda event: None)
                    await LLMAgent(model=model).call("Fail")
                except (ModelError, ConfigError):
                    pass

        descriptors = []
        for _ in range(2):
            asyncio.run(use())
            trio.run(use)
            descriptors.append(len(os.listdir("/dev/fd")))
        assert descriptors[-1] <= descriptors[0] + 1, descriptors
        assert set(contacted) == {"127.0.0.1"}, contacted
        assert importers and threading.main_thread() not in importers
        assert os.environ == before and os.listdir() == [".env"]
        assert gc.get_threshold()[0] == 200_000 and thresholds == {1_000_000}

        warnings.filterwarnings("ignore", ".*multi-threaded")  # what Python says of any fork
        gc.freeze()  # or each exit spends seconds collecting litellm

        async def leave_a_callback_waiting():
            from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER

            inside.set(True)
            GLOBAL_LOGGING_WORKER.ensure_initialized_and_enqueue(callback())
            meeting.wait()
            meeting.wait()

        async def callback():
            if os.getpid() != parent:
                print("a child ran its parent's callback")

        parent, meeting = os.getpid(), threading.Barrier(2)
        for child_asks in True, False:
            start_in_background(leave_a_callback_waiting)
            meeting.wait()
            if not (child := os.fork()):
                # A child's copies of its parent's connections are not its own to close.
                warnings.simplefilter("ignore", ResourceWarning)
                if child_asks:
                    agent.call_sync("Hi")
                sys.exit()
            meeting.wait()
            assert os.waitpid(child, 0)[1] == 0
            agent.call_sync("Hi")
    """
    run(code, fake, tmp_path)
    assert fake.count == 1 + 24 + 3


def test_an_application_that_uses_litellm_keeps_its_settings(fake, tmp_path):
    fake.script = fail_on_request
    code = """
        import contextlib, io
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        import litellm
        from litellm.integrations.custom_logger import CustomLogger
        from loopwright import LLMAgent
        from loopwright.models import LiteLLMModel, ModelError

        gc.freeze()

        class Note(CustomLogger):
            async def async_log_success_event(self, kwargs, *_, **__):
                loops[kwargs["messages"][0]["content"]] = asyncio.get_running_loop()

        loops, litellm.callbacks, litellm.num_retries = {}, [Note()], 2
        agent = LLMAgent(model=LiteLLMModel("openai/gpt-4o", api_base=url, api_key="none"))

        def direct(text):
            messages = [{"role": "user", "content": text}]
            return litellm.acompletion(
                "openai/gpt-4o", messages, api_base=url, api_key="none", num_retries=0
            )

        async def main():
            await agent.call("Load it")
            # As happens if two threads come to its first use at once.
            litellm.in_memory_llm_clients_cache = type(litellm.in_memory_llm_clients_cache)()
            for n in range(10):
                await asyncio.gather(direct(f"own {n}"), agent.call(f"agent {n}"))
            while len(loops) < 21:
                await asyncio.sleep(0.01)
            assert {loops[f"own {n}"] for n in range(10)} == {asyncio.get_running_loop()}
            with contextlib.suppress(ModelError):
                await agent.call("Fail")
            with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(Exception):
                await direct("Fail")
            assert "Give Feedback" in out.getvalue()
            await litellm.close_litellm_async_clients()
            await agent.call("Still open?")

        asyncio.run(asyncio.wait_for(main(), 120))
        gc.collect()
        assert litellm.num_retries == 2 and not litellm.suppress_debug_info
        assert not litellm.disable_hf_tokenizer_download
    """
    run(code, fake, tmp_path)
    assert fake.count == 24


def test_litellm_loads_when_all_its_internals_have_moved(monkeypatch, caplog):
    caplog.set_level("INFO")
    bare = SimpleNamespace()
    monkeypatch.setattr(litellm_setup, "_lost", [])  # or the next test's request would warn
    monkeypatch.setattr(litellm_setup, "import_module", lambda name: bare)
    assert litellm_setup._load.__wrapped__() is bare
    assert "Skipped a step" in caplog.text
