"""The forms of decoder file. Each is a function of an architecture's name and an empty folder."""

from functools import partial

from tests.zoo import dynamo, genai, optimum, static, vision, web

FORMS = {
    "optimum": optimum.export,
    "optimum-nocache": partial(optimum.export, task="text-generation"),
    "optimum-encoder": partial(optimum.export, task="fill-mask"),
    "optimum-fp16": partial(optimum.export, dtype="fp16"),
    "optimum-opset14": partial(optimum.export, opset=14),
    "optimum-o2": partial(optimum.optimize, level="O2"),
    "optimum-o3": partial(optimum.optimize, level="O3"),
    "optimum-int8": optimum.quantize,
    "optimum-merged": optimum.merge,
    **{
        f"optimum-fixed{name}": partial(
            optimum.export, task=task, no_dynamic_axes=True, batch_size=2, sequence_length=static.LENGTH
        )
        for name, task in (("", "text-generation-with-past"), ("-nocache", "text-generation"))
    },
    **{
        f"{kind}-{step}": partial(static.fixed_cache, step=step, kind=kind)
        for kind in ("appended", "scattered")
        for step in (1, 4)
    },
    "qdq": partial(static.quantize, form="QDQ"),
    "qdq-dedicated": partial(static.quantize, form="QDQ", extra_options={"DedicatedQDQPair": True}),
    "qoperator": partial(static.quantize, form="QOperator"),
    "dynamo": dynamo.export,
    "dynamo-functions": partial(dynamo.export, functions=True),
    "dynamo-nocache": partial(dynamo.export, cache=False),
    "transformers-js": web.build,
    "llava": vision.build,
    "genai-fp32": genai.build,
    "genai-fp16": partial(genai.build, precision="fp16", provider="cuda"),
    "genai-int4": partial(genai.build, precision="int4"),
    **{
        f"genai-{name}-{precision}": partial(genai.build, precision=precision, provider="webgpu", **options)
        for name, options in (("webgpu", {}), ("captured", {"enable_webgpu_graph": "true"}))
        for precision in ("fp32", "fp16", "int4")
    },
    "genai-dml": partial(genai.build, precision="fp16", provider="dml"),
    "genai-dml-fp32": partial(genai.build, provider="dml"),
    "genai-gemma4": genai.build_gemma4,
    "genai-positions": genai.build_with_position_ids,
    "genai-last-logits": partial(genai.build, prune_lm_head=True),
    "genai-embeds": partial(genai.build, exclude_embeds=True),
    "genai-unwindowed": partial(genai.build, windowed_kv_cache=False),
    "genai-fp16-unwindowed": partial(genai.build, precision="fp16", provider="cuda", windowed_kv_cache=False),
    "genai-int8-cache": genai.build_with_int8_cache,
    "genai-paged": partial(genai.build, precision="fp16", provider="cuda", use_paged_attention=True),
}
