// Drives the MCP SDK for TypeScript. Each line of input is a call, and is answered with a line.
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");
const { ElicitRequestSchema } = require("@modelcontextprotocol/sdk/types.js");

async function call({ url, answer, timeout, resets, ...parameters }) {
  const capabilities = { elicitation: { form: {} } };
  const client = new Client({ name: "test", version: "1" }, { capabilities });
  client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: { answer } }));
  const requestInit = { headers: { "x-user": "ada" } };
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
  const options = { timeout, resetTimeoutOnProgress: resets, onprogress: () => {} };
  try {
    return (await client.callTool(parameters, undefined, options)).content[0].text;
  } catch (error) {
    return String(error);
  } finally {
    await client.close();
  }
}

(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    const content = await call(JSON.parse(line));
    console.log(JSON.stringify({ messages: [{ content }], warnings: [] }));
  }
})();
