// Answers each [url, request] line of its input with a line of JSON on what that page did, in one Chromium.
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { chromium } from "playwright-core";

const PATIENCE_MS = 120_000;
const QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"];
const LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

// Runs in the page, below any library: what the GPU was really given, and what it rejected.
function watchGpu() {
  globalThis.gpu = { dispatches: 0, errors: [] };
  for (const name of ["dispatchWorkgroups", "dispatchWorkgroupsIndirect"]) {
    const dispatch = GPUComputePassEncoder.prototype[name];
    GPUComputePassEncoder.prototype[name] = function (...sizes) {
      gpu.dispatches += 1;
      return dispatch.apply(this, sizes);
    };
  }
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (descriptor) {
    const device = await requestDevice.call(this, descriptor);
    device.addEventListener("uncapturederror", (event) => gpu.errors.push(event.error.message));
    return device;
  };
}

async function open(url) {
  const page = await browser.newPage();
  const tab = { page, log: [], fetched: [] };
  page.on("console", (message) => tab.log.push(message.text()));
  page.on("request", (request) => tab.fetched.push(request.url()));
  tab.thrown = new Promise((resolve) => page.on("pageerror", resolve));
  await page.addInitScript(watchGpu);
  await page.goto(url);
  return tab;
}

// With a request, the page's `run` gives the answer. Without, its <output> does.
async function answer(page, request) {
  if (!request) return page.textContent("output:not(:empty)", { timeout: 0 });
  await page.evaluate("gpu.dispatches = 0");
  return page.evaluate((request) => run(request), request);
}

// A page stays open until it fails, since compiling its shaders takes most of the time.
async function visit(url, request) {
  if (!tabs.has(url)) tabs.set(url, await open(url));
  const { page, log, fetched, thrown } = tabs.get(url);
  const late = setTimeout(PATIENCE_MS, new Error("the page gave no answer"), { ref: false });
  try {
    const output = await Promise.race([answer(page, request), thrown, late]);
    if (output instanceof Error) throw output;
    const { dispatches, errors } = await page.evaluate("gpu");
    if (errors.length) throw new Error(errors[0]);
    log.length = 0;
    return { output, fetched, dispatches };
  } catch (error) {
    tabs.delete(url);
    await page.close();
    return { error: [error.message, ...log].join("\n") };
  }
}

const args = [...QUIET, ...LOOPBACK_ONLY, ...SOFTWARE_WEBGPU];
const browser = await chromium.launch({ executablePath: process.argv[2], args });
const tabs = new Map();
for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(await visit(...JSON.parse(line))));
}
await browser.close();
