// Uses the official Node clients on the server at the given address. Every reply and every chunk is
// then written out as TypeScript and checked against the client's own type for it.

import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import Anthropic from "@anthropic-ai/sdk";
import { Ollama } from "ollama";
import OpenAI from "openai";
import ts from "typescript";

const url = process.argv[2];
const model = "any";
const question = "How warm is it in two days?";
const messages = [{ role: /** @type {const} */ ("user"), content: question }];
const days = {
  type: /** @type {const} */ ("object"),
  properties: { days: { const: 2 } },
  required: ["days"],
};

const patience = { maxRetries: 0, timeout: 120_000 };

const checks = [
  'import type Anthropic from "@anthropic-ai/sdk";',
  'import type * as Ollama from "ollama";',
  'import type OpenAI from "openai";',
  // Once it has passed through a function, a literal may have fields beyond those of its type.
  "type Mutable<V> = { -readonly [K in keyof V]: Mutable<V[K]> };",
  "declare function sent<const V>(value: V): Mutable<V>;",
  // Ollama's types promise dates where its server sends strings.
  "type Undated<T> = { [K in keyof T]: T[K] extends Date ? string : T[K] };",
];

/**
 * @template T
 * @param {string} type
 * @param {T} value
 */
function typed(type, value) {
  // TypeScript refuses an object that has nothing but a field of ours.
  const json = JSON.stringify(value, (key, part) => (key === "reasoning_content" ? undefined : part));
  checks.push(`{ const reply = sent(${json}); reply satisfies ${type}; }`);
  return value;
}

/**
 * @param {string} type
 * @param {AsyncIterable<unknown>} stream
 */
async function typedStream(type, stream) {
  for await (const chunk of stream) typed(type, chunk);
}

async function chatCompletions() {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", ...patience });
  /** @type {OpenAI.ChatCompletionTool[]} */
  const tools = [{ type: "function", function: { name: "weather", parameters: days } }];
  const call = /** @type {const} */ ({
    tool_choice: "required",
    parallel_tool_calls: false,
    reasoning_effort: "none",
  });
  for (const more of [{ max_tokens: 6, logprobs: true, top_logprobs: 2 }, { tools, ...call }]) {
    const request = { model, messages, temperature: 0, ...more };
    const reply = typed("OpenAI.ChatCompletion", await client.chat.completions.create(request));
    const stream = client.chat.completions.stream(request);
    await typedStream("OpenAI.ChatCompletionChunk", stream);
    const streamed = await stream.finalChatCompletion();
    assert.equal(streamed.choices[0].finish_reason, reply.choices[0].finish_reason);
  }
  const text = { model, prompt: question, max_tokens: 3, logprobs: 2 };
  typed("OpenAI.Completion", await client.completions.create(text));
  const embedding = /** @type {const} */ ({ model, input: question, encoding_format: "float" });
  typed("OpenAI.CreateEmbeddingResponse", await client.embeddings.create(embedding));
  typed("OpenAI.Model", (await client.models.list()).data[0]);
}

async function responses() {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "unused", ...patience });
  /** @type {OpenAI.Responses.Tool[]} */
  const tools = [{ type: "function", name: "weather", parameters: days, strict: true }];
  const reasoning = /** @type {const} */ ({ effort: "none" });
  /** @type {[string, Omit<OpenAI.Responses.ResponseCreateParams, "stream">][]} */
  const cases = [
    ["reasoning", { max_output_tokens: 6 }],
    ["message", { max_output_tokens: 6, reasoning, top_logprobs: 1 }],
    ["function_call", { tools, tool_choice: { type: "function", name: "weather" }, reasoning }],
  ];
  for (const [kind, more] of cases) {
    const request = { model, input: question, temperature: 0, ...more };
    const first = typed("OpenAI.Responses.Response", await client.responses.create(request));
    const stream = client.responses.stream({ ...request, previous_response_id: first.id });
    // The client adds `output_text` to a whole response, but its type wants it in events too.
    for await (const event of stream) {
      const response = "response" in event && { response: { ...event.response, output_text: "" } };
      typed("OpenAI.Responses.ResponseStreamEvent", { ...event, ...response });
    }
    assert.equal((await stream.finalResponse()).output[0].type, kind);
  }
}

async function anthropic() {
  const client = new Anthropic({ baseURL: url, apiKey: "unused", ...patience });
  /** @type {[string[], Partial<Anthropic.MessageCreateParamsNonStreaming>][]} */
  const cases = [
    [["thinking", "text"], { thinking: { type: "enabled", budget_tokens: 4 }, max_tokens: 12 }],
    [["tool_use"], { tools: [{ name: "weather", input_schema: days }], tool_choice: { type: "tool", name: "weather" } }],
  ];
  for (const [kinds, more] of cases) {
    const request = { model, messages, max_tokens: 200, temperature: 0, ignore_eos: true, ...more };
    typed("Anthropic.Message", await client.messages.create(request));
    const stream = client.messages.stream(request);
    await typedStream("Anthropic.RawMessageStreamEvent", stream);
    assert.deepEqual((await stream.finalMessage()).content.map((block) => block.type), kinds);
  }
}

async function ollama() {
  const client = new Ollama({ host: url });
  const brief = { model, logprobs: true, options: { num_predict: 4 } };
  typed("Undated<Ollama.ChatResponse>", await client.chat({ ...brief, messages }));
  typed("Undated<Ollama.GenerateResponse>", await client.generate({ ...brief, prompt: question }));
  typed("Ollama.EmbedResponse", await client.embed({ model, input: question }));
  typed("Ollama.EmbeddingsResponse", await client.embeddings({ model, prompt: question }));
  typed("Undated<Ollama.ModelResponse>", (await client.ps()).models[0]);
  typed("Ollama.ModelDetails", (await client.show({ model })).details);
}

for (const dialect of [chatCompletions, responses, anthropic, ollama]) await dialect();

// Within the project, so that it finds the clients.
mkdirSync("target/tmp", { recursive: true });
const file = "target/tmp/replies.mts";
writeFileSync(file, checks.join("\n"));
const options = { strict: true, noEmit: true, skipLibCheck: true, module: ts.ModuleKind.NodeNext };
const faults = ts.getPreEmitDiagnostics(ts.createProgram([file], options));
assert.deepEqual(faults.map((fault) => ts.flattenDiagnosticMessageText(fault.messageText, "\n")), []);
