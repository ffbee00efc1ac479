"""A support desk: triage, two specialists, a guardrail, and refunds that a person approves.

    python examples/support_desk.py say ada "Please refund order A-1001. It arrived broken."
    python examples/support_desk.py pending
    python examples/support_desk.py approve ada --amount 30      # or: deny ada "No receipt."
    python examples/support_desk.py say ada "And my router is offline."
    python examples/support_desk.py history ada
    python examples/support_desk.py spending acme

Each command is a process of its own. Runs and conversations are kept in desk.db, and payments are
appended to desk.ledger. Set DESK_MODEL to a litellm name, such as openai/gpt-5.6; without it, a
scripted stand-in goes by keywords. `flow` takes the customer's id as its context.

A tenant's customers share a monthly budget. A refund that nobody approves is denied after a day, or
after DESK_APPROVAL_SECONDS. `web_app` serves the desk to a chat front end, and so does this:

    loopwright serve examples/support_desk.py:flow --user ada --may-answer none --store desk.db
"""

import argparse
import asyncio
import os
import re
import sys
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field

from loopwright import (
    Allow,
    Budget,
    Context,
    Deny,
    Guard,
    HandoffFlow,
    LLMAgent,
    LoopwrightError,
    Paused,
    ToolCall,
    ToolError,
    ask_first,
    current_call,
    supervise,
    tool,
)
from loopwright.models import Request
from loopwright.stores import RunInfo, SQLiteStore, read_run
from loopwright.testing import ScriptedModel, tool_call

TENANTS = {"ada": "acme", "bob": "globex"}
MONTHLY_REQUESTS = 1000
APPROVAL_SECONDS = float(os.environ.get("DESK_APPROVAL_SECONDS", 24 * 60 * 60))
PRICES = {("ada", "A-1001"): 80.0, ("bob", "B-2002"): 15.0}
CARD = re.compile(r"\b\d(?:[ -]?\d){12,18}\b")


def order_price(order: str, customer: Context[str]) -> float:
    """Look up what the customer paid for an order."""
    if (customer, order) not in PRICES:
        raise ToolError(f"This customer has no order {order}.")
    return PRICES[customer, order]


@tool(at_most_once=True)
def refund(order: str, amount: Annotated[float, Field(gt=0)], customer: Context[str]) -> str:
    """Pay the customer back for an order."""
    with open("desk.ledger", "a", encoding="utf-8") as ledger:
        print(customer, order, f"{amount:.2f}", current_call().key, file=ledger)
    return f"Refunded {amount:.2f} on order {order}."


def line_status() -> str:
    """Check the network for outages."""
    return "There is no outage. Restart the router."


def at_most_the_price(call: ToolCall) -> Deny | None:
    """Binds the model and the approver alike."""
    if call.name == "refund":
        price = PRICES.get((current_call().context, call.args["order"]), 0)
        if call.args["amount"] > price:
            return Deny(f"The customer paid {price:.2f} for that order.")
    return None


def hide_cards(text: str) -> str:
    return CARD.sub("[card number]", text)


def stand_in(request: Request) -> str | ToolCall:
    last, tools = request.messages[-1], [each.name for each in request.tools]
    asked = next(each.text for each in reversed(request.messages) if each.role == "user")
    called = request.messages[-2].tool_calls[0].name if last.role == "tool" else ""
    order = re.search(r"[A-Z]-\d+", asked)
    about = "billing" if order or "refund" in asked else "tech" if "router" in asked else ""
    if f"transfer_to_{about}" in tools:
        return tool_call(f"transfer_to_{about}")
    if called == "order_price" and order and not last.is_error:
        return tool_call("refund", order=order[0], amount=float(last.text))
    if called and not called.startswith("transfer_to_"):
        return last.text.splitlines()[0]
    if order:
        return tool_call("order_price", order=order[0])
    if about == "tech":
        return tool_call("line_status")
    return "Which order is it?" if about else "I can help with a refund or with your router."


model = os.environ.get("DESK_MODEL") or ScriptedModel(stand_in)
triage = LLMAgent(
    name="triage",
    model=model,
    system_prompt="Hand refunds to billing, and faults to tech. Ask if you cannot tell which.",
)
billing = LLMAgent(
    name="billing",
    model=model,
    system_prompt="Refund faulty orders, and say what was paid. Hand faults to tech.",
    tools=[order_price, refund],
    permissions=[
        at_most_the_price,
        ask_first(
            "refund",
            when=lambda call: call.args["amount"] > 20,
            editable=True,
            expires=APPROVAL_SECONDS,
        ),
    ],
)
tech = LLMAgent(
    name="tech",
    model=model,
    system_prompt="Help with the customer's connection. Hand refunds to billing.",
    tools=[line_status],
)
flow = Guard(
    HandoffFlow([triage, billing, tech], name="support"),
    input=[hide_cards],
    output=[hide_cards],
    name="desk",
)


def account_of(tenant: str) -> str:
    return f"{tenant}/{datetime.now(UTC):%Y-%m}"


def options(customer: str) -> dict:
    tenant = TENANTS.get(customer, "guests")
    return {
        "context": customer,
        "tags": {"user": customer, "tenant": tenant},
        "budget": Budget(requests=MONTHLY_REQUESTS, account=account_of(tenant)),
    }


def web_app(store: SQLiteStore, identify):
    """Return an AG-UI application, whose customers wait for staff."""
    from loopwright.serve import agui_app

    return agui_app(
        flow, store=store, identify=identify, options=options, may_answer=lambda question: False
    )


async def catch_up(store: SQLiteStore) -> None:
    """Go on with the runs whose approval has come or has expired, or whose process was killed."""

    def options_of(run: RunInfo) -> dict:
        return options(run.tags["user"])

    await supervise([flow], store=store, options=options_of, once=True)


async def say(store: SQLiteStore, customer: str, text: str) -> None:
    await catch_up(store)
    if waiting := await store.questions(tags={"user": customer}):
        await store.send(waiting[0].run_id, text)
        print("Noted. You will have an answer once the refund is decided.")
    else:
        print(
            await flow.call(text, store=store, memory=store.memory(customer), **options(customer))
        )


async def pending(store: SQLiteStore) -> None:
    for question in await store.questions():
        print(f"{question.tags['user']}: {question.text}")


async def decide(store: SQLiteStore, customer: str, answer: Allow | Deny) -> None:
    if not (waiting := await store.questions(tags={"user": customer})):
        sys.exit(f"No refund of {customer}'s waits for approval.")
    question = waiting[0]
    await store.answer(question.run_id, {question.id: answer}, by="staff")
    await catch_up(store)
    async for _ in store.follow(question.run_id):  # a server may have been first to resume it
        pass
    run = await read_run(question.run_id, store=store, steps=False)
    if error := run.refusal or run.result.error:
        raise error
    print(run.result)


async def history(store: SQLiteStore, customer: str) -> None:
    for entry in await store.memory(customer).transcript():
        if entry.message.role in ("user", "assistant") and entry.message.text:
            print(f"{entry.message.role}: {entry.message.text}")


async def main(args: argparse.Namespace) -> None:
    async with SQLiteStore("desk.db") as store:
        try:
            match args.command:
                case "say":
                    await say(store, args.customer, args.text)
                case "pending":
                    await pending(store)
                case "approve":
                    edits = {} if args.amount is None else {"amount": args.amount}
                    await decide(store, args.customer, Allow(args=edits))
                case "deny":
                    await decide(store, args.customer, Deny(args.text))
                case "history":
                    await history(store, args.customer)
                case "spending":
                    usage = await store.spending(account_of(args.tenant))
                    print(f"{usage.requests} of {MONTHLY_REQUESTS} requests")
        except Paused:
            print("A colleague has to approve this refund.")


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = whole.add_subparsers(dest="command", required=True)
    commands.add_parser("pending", help="list the refunds that wait")
    commands.add_parser("spending", help="show a tenant's month").add_argument("tenant")
    for name, purpose in [
        ("say", "send a customer's message"),
        ("approve", "approve a customer's refund"),
        ("deny", "refuse a customer's refund, with a reason"),
        ("history", "show a customer's conversation"),
    ]:
        command = commands.add_parser(name, help=purpose)
        command.add_argument("customer")
        if name in ("say", "deny"):
            command.add_argument("text")
        elif name == "approve":
            command.add_argument("--amount", type=float, help="pay this amount instead")
    return whole


if __name__ == "__main__":
    try:
        asyncio.run(main(parser().parse_args()))
    except LoopwrightError as error:
        sys.exit(str(error))
