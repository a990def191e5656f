"""The forms of decoder file. Each is a function of an architecture's name and an empty folder."""

from functools import partial

from tests.zoo import genai, optimum

FORMS = {
    "optimum": optimum.export,
    "optimum-nocache": partial(optimum.export, task="text-generation"),
    "optimum-encoder": partial(optimum.export, task="fill-mask"),
    "optimum-fp16": partial(optimum.export, dtype="fp16"),
    "optimum-opset14": partial(optimum.export, opset=14),
    "optimum-o2": partial(optimum.export, optimize="O2"),
    "optimum-o3": partial(optimum.export, optimize="O3"),
    "genai-fp32": genai.build,
    "genai-fp16": partial(genai.build, precision="fp16", provider="cuda"),
    "genai-int4": partial(genai.build, precision="int4"),
    "genai-last-logits": partial(genai.build, prune_lm_head=True),
    "genai-embeds": partial(genai.build, exclude_embeds=True),
    "genai-paged": partial(genai.build, precision="fp16", provider="cuda", use_paged_attention=True),
}
