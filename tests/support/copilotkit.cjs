// Drives CopilotKit's core as its chat component does. Each line of input is one action of a page.
const { CopilotKitCore, ɵInterruptState } = require("@copilotkit/core");
const { writeFileSync } = require("fs");

const errors = [];
const print = console.log;
console.log = console.info = console.warn = console.error = () => {};
const headers = { "x-user": "ada" };
const until = async (done) => {
  while (!done()) await new Promise((resolve) => setTimeout(resolve, 10));
};
const realFetch = fetch;
globalThis.fetch = (url, init) => {
  const { hostname } = new URL(url.url ?? url);
  if (hostname === "127.0.0.1") return realFetch(url, init);
  errors.push(`It tried to reach ${hostname}`);
  return Promise.reject(new Error("Only loopback is allowed."));
};
let core, agent;

// CopilotKit's own server, between the page and ours.
async function runtimeBefore(url) {
  const { HttpAgent } = require("@ag-ui/client");
  const { CopilotRuntime } = require("@copilotkit/runtime/v2");
  const { createCopilotNodeListener } = require("@copilotkit/runtime/v2/node");
  const runtime = new CopilotRuntime({ agents: { default: new HttpAgent({ url, headers }) } });
  const server = require("http").createServer(createCopilotNodeListener({ runtime, basePath: "/" }));
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return `http://127.0.0.1:${server.address().port}`;
}

async function load(runtimeUrl) {
  globalThis.window = { location: new URL(runtimeUrl) }; // or it takes this for a server, and waits
  const show = { name: "show", description: "Show it.", handler: async ({ order }) => `shown ${order}` };
  core = new CopilotKitCore({ runtimeUrl, headers, tools: [show] });
  core.subscribe({ onError: ({ error }) => void errors.push(error.message) });
  core.addContext({ description: "page", value: "Orders" });
  await until(() => core.getAgent("default") || errors.length);
  agent = core.getAgent("default");
  agent.threadId = "t";
}

// What `useInterrupt` does when its Approve button is pressed.
function approve() {
  const state = new ɵInterruptState();
  state.setStandard(agent.pendingInterrupts);
  const { resume, toolResults } = state.resolve({ approved: true }, undefined, agent.messages);
  for (const each of toolResults) agent.addMessage({ id: crypto.randomUUID(), role: "tool", ...each });
  return core.runAgent({ agent, resume });
}

async function suggest() {
  core.addSuggestionsConfig({ instructions: "pay A-9", available: "always" });
  core.reloadSuggestions("default");
  await until(() => !core.getSuggestions("default").isLoading);
}

async function act(action) {
  if (action.runtime) return { url: await runtimeBefore(action.runtime) };
  if (action.load) await load(action.load);
  const watching = agent.subscribe({
    onMessagesChanged: ({ messages }) => {
      if (!action.at || messages.at(-1)?.content !== action.at) return;
      if (action.touch) writeFileSync(action.touch, "");
      else if (action.stop) core.stopAgent({ agent });
      else agent.abortController.abort(); // the page is closed
    },
  });
  if (action.load) await core.connectAgent({ agent });
  if (action.say) {
    agent.addMessage({ id: crypto.randomUUID(), role: "user", content: action.say });
    await core.runAgent({ agent });
  }
  if (action.approve) await approve();
  if (action.suggest) await suggest();
  watching.unsubscribe();
  const { suggestions } = core.getSuggestions("default");
  return { messages: agent.messages, interrupts: agent.pendingInterrupts, suggestions };
}

(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    const report = await act(JSON.parse(line)).catch((error) => ({ error: error.stack }));
    print(JSON.stringify({ messages: [], ...report, warnings: errors.splice(0) }));
  }
  process.exit();
})();
