// check_openai_node.py starts the servers, and gives their addresses and what the tiny model says.
import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI from "openai";

const { url, key, embedderUrl, vector, replies, tools, calls } = JSON.parse(process.env.GIVEN);
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: key, maxRetries: 0 });
const tiny = { model: "tiny", temperature: 0 };
const user = (content) => [{ role: "user", content }];
const clock = { name: "clock", strict: true, schema: tools[1].function.parameters };

test("models", async () => {
  const names = [];
  for await (const model of client.models.list()) names.push(model.id);
  assert.deepEqual(names, [(await client.models.retrieve("tiny")).id]);
});

test("a stream adds up to the whole reply", async () => {
  const request = { ...tiny, messages: user("think"), n: 2, logprobs: true };
  const whole = await client.chat.completions.create(request);
  const stream = client.chat.completions.stream({ ...request, stream_options: { include_usage: true } });
  const thoughts = ["", ""];
  for await (const chunk of stream) {
    for (const { index, delta } of chunk.choices) thoughts[index] += delta.reasoning ?? "";
  }
  const streamed = await stream.finalChatCompletion();
  const gist = ({ message, finish_reason, logprobs }) =>
    [message.content, finish_reason, logprobs.content.map((one) => one.token)];
  assert.deepEqual(streamed.choices.map(gist), whole.choices.map(gist));
  assert.deepEqual([...thoughts, whole.choices[1].message.content], ["Let me see.", "Let me see.", "Yes."]);
  assert.equal(streamed.usage.total_tokens, whole.usage.total_tokens);
});

for (const stream of [false, true]) {
  test(`runTools, with stream: ${stream}`, async () => {
    const made = [];
    const runnable = tools.map(({ type, function: tool }) => {
      const call = (given) => (made.push([tool.name, given]), "rain");
      return { type, function: { ...tool, parse: JSON.parse, function: call } };
    });
    const runner = client.chat.completions.runTools({ ...tiny, messages: user("act"), tools: runnable, stream });
    assert.equal(await runner.finalContent(), replies.rain);
    assert.deepEqual(made, calls);
  });
}

test("replies are parsed", async () => {
  const response_format = { type: "json_schema", json_schema: clock };
  const chat = await client.chat.completions.parse({ ...tiny, messages: user("json"), response_format });
  const text = { format: { type: "json_schema", ...clock } };
  const response = await client.responses.parse({ ...tiny, input: "json", text });
  assert.deepEqual(JSON.parse(chat.choices[0].message.content), { utc: false });
  assert.deepEqual(JSON.parse(response.output_text), { utc: false });
});

test("completions", async () => {
  let text = "";
  const stream = await client.completions.create({ ...tiny, prompt: "hi:", max_tokens: 50, stream: true });
  for await (const chunk of stream) text += chunk.choices[0].text;
  assert.equal(text, replies.hi);
});

test("a chain of responses", async () => {
  const flat = tools.map((tool) => ({ type: "function", ...tool.function }));
  const first = await client.responses.stream({ ...tiny, input: "act", tools: flat }).finalResponse();
  const made = first.output.filter((item) => item.type === "function_call");
  assert.deepEqual(made.map((call) => [call.name, JSON.parse(call.arguments)]), calls);
  const input = made.map(({ call_id }) => ({ type: "function_call_output", call_id, output: "rain" }));
  const chained = await client.responses.create({ ...tiny, input, previous_response_id: first.id });
  const handedBack = await client.responses.create({ ...tiny, input: [...user("act"), ...first.output, ...input] });
  assert.deepEqual([chained.output_text, handedBack.output_text], [replies.rain, replies.rain]);
});

test("a background response is resumed", async () => {
  const { id } = await client.responses.create({ ...tiny, input: "hi", background: true });
  const response = await client.responses.stream({ response_id: id, starting_after: 2 }).finalResponse();
  assert.equal(response.output[0].content[0].text, replies.hi);
});

test("embeddings, which it asks for as base64", async () => {
  const embedder = new OpenAI({ baseURL: `${embedderUrl}/v1`, apiKey: "none" });
  const { data } = await embedder.embeddings.create({ model: "embedder", input: "Hello" });
  assert.equal(data[0].embedding.length, vector.length);
  assert.ok(vector.every((number, index) => Math.abs(number - data[0].embedding[index]) < 1e-6));
});

test("errors have their classes", async () => {
  await assert.rejects(client.withOptions({ apiKey: "wrong" }).models.list(), OpenAI.AuthenticationError);
  await assert.rejects(client.models.retrieve("other"), OpenAI.NotFoundError);
  const tooLong = client.chat.completions.create({ ...tiny, messages: user("hi".repeat(999)), stream: true });
  await assert.rejects(tooLong, { status: 400, code: "context_length_exceeded" });
});
