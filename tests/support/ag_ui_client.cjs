// Drives AG-UI's own client. Each line of input is a request, and is answered with a line.
const { HttpAgent } = require("@ag-ui/client");
const { writeFileSync } = require("fs");

const warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));
const devices = {};

(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    // When the text `at` shows, the page is closed, or else the file `touch` is made.
    const { url, device, say, add, forget, keep, at, touch, ...parameters } = JSON.parse(line);
    const report = { types: [], views: [] };
    devices[device] ??= new HttpAgent({ url, threadId: "t", headers: { "x-user": "ada" } });
    const agent = devices[device];
    agent.url = url;
    if (forget) agent.setMessages([]);
    if (keep) agent.setMessages(agent.messages.slice(0, keep));
    if (add) agent.addMessage(add);
    if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
    const onMessagesChanged = ({ messages }) => {
      report.views.push(messages.map((message) => structuredClone(message.content)));
      if (at && messages.at(-1)?.content === at) touch ? writeFileSync(touch, "") : agent.abortRun();
    };
    try {
      const onEvent = ({ event }) => void report.types.push(event.type);
      await agent.runAgent(parameters, { onEvent, onMessagesChanged });
    } catch (error) {
      report.error = String(error);
    }
    const state = { messages: agent.messages, interrupts: agent.pendingInterrupts };
    console.log(JSON.stringify({ ...report, ...state, warnings: warnings.splice(0) }));
  }
})();
