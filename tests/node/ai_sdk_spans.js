// Makes AI SDK calls for each case of the JSON argument: once with the default spans, and once with provider metadata.
// The exporter reads its settings from OTEL_*.
import { AsyncLocalStorage } from "node:async_hooks";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { OpenTelemetry } from "@ai-sdk/otel";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { BatchSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";
import { context, ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { embed, generateText, jsonSchema, streamText } from "ai";

const PROMPT = "the launch code is swordfish";
globalThis.AI_SDK_LOG_WARNINGS = false;

async function runCase({ name, api, model: modelId, url, stream }, functionId, options) {
  const settings = { baseURL: url, apiKey: "dummy" };
  const provider = api === "messages" ? createAnthropic(settings) : createOpenAI(settings);
  const call = {
    maxRetries: 0,
    // An embedding's spans have no function id.
    runtimeContext: { tenant: "acme", user_id: name, feature: api === "embeddings" ? functionId : undefined },
    telemetry: {
      functionId,
      includeRuntimeContext: { tenant: true, user_id: true, feature: true },
      integrations: [new OpenTelemetry({ runtimeContext: true, ...options })],
    },
  };
  if (api === "embeddings") return embed({ ...call, model: provider.embedding(modelId), value: PROMPT });
  const request = { ...call, model: provider[api](modelId), prompt: PROMPT };
  if (!stream) return generateText(request);
  const controller = new AbortController();
  for await (const _ of streamText({ ...request, abortSignal: controller.signal, onError() {} }).textStream) {
    if (name === "aborted") controller.abort();
  }
}

// The outer model's mock transport calls the tool `search`, which runs another agent.
function runNestedAgents({ model: modelId, url }) {
  const integrations = [new OpenTelemetry({ runtimeContext: true })];
  const createModel = (fetch) => createOpenAI({ baseURL: url, apiKey: "dummy", fetch }).chat(modelId);
  const toolCall = { id: "call_1", type: "function", function: { name: "search", arguments: "{}" } };
  const choice = { index: 0, message: { role: "assistant", tool_calls: [toolCall] }, finish_reason: "tool_calls" };
  const reply = { choices: [choice], usage: { prompt_tokens: 5, completion_tokens: 2 } };
  const reader = { model: createModel(), prompt: PROMPT, telemetry: { functionId: "reader", integrations } };
  return generateText({
    model: createModel(async () => Response.json(reply)),
    prompt: PROMPT,
    tools: {
      search: { inputSchema: jsonSchema({ type: "object" }), execute: async () => (await generateText(reader)).text },
    },
    runtimeContext: { tenant: "acme", user_id: "nested agents", session_id: "conversation-1" },
    telemetry: {
      functionId: "triage",
      includeRuntimeContext: { tenant: true, user_id: true, session_id: true },
      integrations,
    },
  });
}

// The subset of Node's usual context manager that the SDK needs to make a tool's span the active one.
const storage = new AsyncLocalStorage();
context.setGlobalContextManager({
  active: () => storage.getStore() ?? ROOT_CONTEXT,
  with: (active, callback, receiver, ...values) => storage.run(active, () => callback.apply(receiver, values)),
});
const tracerProvider = new TracerProvider({
  spanProcessors: [new BatchSpanProcessor({ exporter: new OTLPTraceExporter() })],
});
trace.setGlobalTracerProvider(tracerProvider);
const cases = JSON.parse(process.argv[2]);
for (const testCase of cases) {
  await runCase(testCase, "default", {}).catch(() => {});
  await runCase(testCase, "metadata", { providerMetadata: true }).catch(() => {});
}
await runNestedAgents(cases.find(({ name }) => name === "chat"));
await tracerProvider.shutdown();
