// Generates from an image and a prompt with transformers.js, and prints the [context, logits] pairs.
import { AutoModelForImageTextToText, LogitsProcessorList, Tensor, env } from "@huggingface/transformers";

const { folder, ids, pixels, shape, dtype } = JSON.parse(process.argv[2]);
env.allowRemoteModels = false;
const model = await AutoModelForImageTextToText.from_pretrained(folder, { dtype });

const row = (list) => new Tensor("int64", list.map(BigInt), [1, list.length]);
const seen = [];
const record = new LogitsProcessorList();
record.push((contexts, logits) => {
  seen.push([contexts[0].map(Number), [...logits[0].data]]);
  return logits;
});
await model.generate({
  input_ids: row(ids),
  attention_mask: row(ids.map(() => 1)),
  pixel_values: new Tensor("float32", pixels, shape),
  max_new_tokens: 6,
  logits_processor: record,
});
console.log(JSON.stringify(seen));
