// Prints the cache inputs that transformers.js makes for each config.
import { readFileSync } from "node:fs";
import { getCacheNames } from "./node_modules/@huggingface/transformers/src/configs.js";

const names = (config) => {
  try {
    return [...getCacheNames(config)];
  } catch {
    return [];
  }
};
console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map((pair) => pair.map(names))));
