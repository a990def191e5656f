// Generates with an encoder-decoder in transformers.js, and prints the [context, logits] pairs that it computed.
import { readFileSync } from "node:fs";
import * as transformers from "@huggingface/transformers";

const { folder, kind, inputs, options } = JSON.parse(readFileSync(0, "utf8"));
transformers.env.allowRemoteModels = false;
const model = await transformers[`AutoModelFor${kind}`].from_pretrained(folder, { dtype: "fp32", subfolder: "" });

const tensor = ([type, data, dims]) => new transformers.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims);
const seen = [];
const prepare = model.prepare_inputs_for_generation.bind(model);
model.prepare_inputs_for_generation = (contexts, ...others) => {
  seen.push([contexts[0].map(Number)]);
  return prepare(contexts, ...others);
};
const forward = model.forward.bind(model);
model.forward = async (given) => {
  const output = await forward(given);
  seen.at(-1)?.push([...output.logits.data.slice(-output.logits.dims[2])]);
  return output;
};
await model.generate({ ...Object.fromEntries(Object.entries(inputs).map(([k, v]) => [k, tensor(v)])), ...options });
console.log(JSON.stringify(seen));
