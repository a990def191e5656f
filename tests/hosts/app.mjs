// Generates with transformers.js and prints the [context, logits] pairs that it computed.
import { AutoModelForCausalLM, LogitsProcessorList, Tensor, env } from "@huggingface/transformers";

const { folder, rows, options } = JSON.parse(process.argv[2]);
env.allowRemoteModels = false;
const model = await AutoModelForCausalLM.from_pretrained(folder, options);

const width = Math.max(...rows.map((row) => row.length));
const leftPadded = (lists) =>
  new Tensor("int64", lists.flatMap((list) => [...Array(width - list.length).fill(0), ...list].map(BigInt)), [
    lists.length,
    width,
  ]);

const seen = [];
const record = new LogitsProcessorList();
record.push((contexts, logits) => {
  contexts.forEach((context, i) => seen.push([context.slice(width - rows[i].length).map(Number), [...logits[i].data]]));
  return logits;
});
await model.generate({
  input_ids: leftPadded(rows),
  attention_mask: leftPadded(rows.map((row) => row.map(() => 1))),
  max_new_tokens: 6,
  logits_processor: record,
});
console.log(JSON.stringify(seen));
