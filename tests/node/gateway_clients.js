// Calls the gateway with the real SDKs. Each call's step names its scenario, for the gateway and for the fake provider.
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

const [gatewayUrl] = process.argv.slice(2);
const options = { apiKey: "dummy", defaultHeaders: { "X-Tokenbook-Tenant": "node" } };
const openai = new OpenAI({ ...options, baseURL: `${gatewayUrl}/openai/v1` });
const anthropic = new Anthropic({ ...options, baseURL: `${gatewayUrl}/anthropic` });
const messages = [{ role: "user", content: "Name three rivers." }];
const calls = [
  (body, request) => openai.chat.completions.create({ model: "gpt-4.1-nano", messages, ...body }, request),
  (body, request) => openai.responses.create({ model: "gpt-4.1-nano", input: messages, ...body }, request),
  (body, request) => anthropic.messages.create({ model: "claude-haiku-4-5", max_tokens: 99, messages, ...body }, request),
];

function buildRequest(step, headers = {}) {
  return { headers: { "X-Tokenbook-Step": step, ...headers } };
}

for (const call of calls) {
  await call({}, buildRequest("plain"));
  await call({}, buildRequest("retried", { "x-demo-fault": "429,500" }));
  for await (const chunk of await call({ stream: true }, buildRequest("streamed"))) {
    if (chunk.choices?.length === 0) throw new Error("received a usage chunk that was not requested");
  }
  for await (const _ of await call({ stream: true }, buildRequest("cancelled", { "x-demo-stall-after": "1" }))) break;
}
