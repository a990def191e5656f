"""Apps as their makers write them. They run in a process that cannot import ngm_onnx.

Each returns what the host computed, as (context, logits) pairs, for the test to hold against the reference.
"""

import functools
import json

import numpy as np


def optimum_generate(folder, rows, *, io_binding=False, beams=1, use_cache=True, steps=6):
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=io_binding, use_cache=use_cache)
    assert model.use_io_binding == io_binding
    width = max(map(len, rows))
    pads = [width - len(row) for row in rows]
    ids = torch.tensor([[0] * pad + row for pad, row in zip(pads, rows, strict=True)])
    mask = (torch.arange(width) >= torch.tensor(pads)[:, None]).long()
    seen = []

    def record(contexts, scores):
        for index, context in enumerate(contexts.tolist()):
            seen.append((context[pads[index // beams] :], scores[index].numpy().copy()))
        return scores

    options = {"max_new_tokens": steps, "num_beams": beams, "eos_token_id": None, "use_cache": use_cache}
    model.generate(input_ids=ids, attention_mask=mask, logits_processor=[record], **options)
    return seen


def _generator(folder, *, overlay=None, drafting=None, **search):
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    config.clear_providers()
    config.overlay(json.dumps(overlay or {}))
    model = og.Model(config)
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(**{"max_length": 96, "do_sample": False} | search)
    if drafting:
        parameters.set_speculative_options(**drafting)
    return og.Generator(model, parameters)


def genai_chat(folder, script, **options):
    return play(_generator(folder, **options), script)


def play(generator, script):
    """A script of ("append", ids), ("generate", count) and ("rewind", length), on one generator."""
    seen = []
    for verb, argument in script:
        if verb == "rewind":
            generator.rewind_to(argument)
        elif verb == "append":
            generator.append_tokens(argument)
        for _ in range(argument if verb == "generate" else 0):
            seen.append((generator.get_sequence(0).tolist(), generator.get_logits()[0, -1].copy()))
            generator.generate_next_token()
            generator.get_logits()  # else an appended turn skips this token, in an untouched model too
    return seen


def genai_batch(folder, rows, steps=6, **options):
    """Rows are padded on the right with id 0, from which GenAI makes its mask."""
    generator, seen = _generator(folder, batch_size=len(rows), min_length=96, **options), []
    generator.append_tokens(np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows]))
    for _ in range(steps):
        seen += zip(rows, generator.get_logits()[:, -1].copy(), strict=True)
        generator.generate_next_token()
        rows = [[*row, int(token)] for row, token in zip(rows, generator.get_next_tokens(), strict=True)]
    return seen


def _steps(generator, steps):
    seen = []
    for _ in range(steps):
        logits = generator.get_logits()[:, -1].copy()
        generator.generate_next_token()
        seen.append((logits, generator.get_next_tokens().tolist()))
    return seen


def genai_beams(folder, ids, beams, steps=6):
    """For each step, the beams' logits and the tokens then chosen. GenAI does not tell a beam's parent."""
    generator = _generator(folder, num_beams=beams)
    generator.append_tokens(ids)
    return _steps(generator, steps)


def genai_draft(folder, ids, steps):
    """The tokens, the graph's latest logits after each step, and the counts of drafted tokens."""
    generator, outputs = _generator(folder, drafting={"ngram_size": 2, "max_draft_tokens": 4}), []
    generator.append_tokens(ids)
    for _ in range(steps):
        generator.generate_next_token()
        outputs.append(generator.get_output("logits")[0].copy())
    return generator.get_sequence(0).tolist(), outputs, generator.get_speculative_stats()


def genai_strengths(folder, ids, strengths, scratch):
    """The logits after `ids` at each strength; None keeps the model's own."""
    import onnxruntime
    import onnxruntime_genai as og

    model, seen = og.Model(str(folder)), []
    adapters = og.Adapters(model)
    for strength in strengths:
        generator = og.Generator(model, og.GeneratorParams(model))
        if strength is not None:
            adapter, path = onnxruntime.AdapterFormat(), str(scratch / f"{strength}.onnx_adapter")
            adapter.set_parameters(
                {"ngm_onnx.strength": onnxruntime.OrtValue.ortvalue_from_numpy(np.array([strength], "f"))}
            )
            adapter.export_adapter(path)
            adapters.load(path, str(strength))
            generator.set_active_adapter(adapters, str(strength))
        generator.append_tokens(ids)
        seen.append(generator.get_logits()[0, -1].copy())
    return seen


def optimum_seq2seq(folder, kind, inputs, *, load=None, **options):
    """For each step, each row's context and its logits, as the model gave them; and the encoder's output."""
    import torch
    from optimum import onnxruntime

    model, seen = getattr(onnxruntime, f"ORTModelFor{kind}").from_pretrained(folder, **load or {}), []
    prepare, forward = model.prepare_inputs_for_generation, model.forward

    @functools.wraps(prepare)
    def note_contexts(ids, *others, **named):
        seen.append([ids.tolist()])
        return prepare(ids, *others, **named)

    @functools.wraps(forward)
    def note_logits(*given, **named):
        output = forward(*given, **named)
        if seen and len(seen[-1]) == 1:  # Whisper tells the language in a call of its own
            states, mask = named["encoder_outputs"][0].numpy(), named.get("attention_mask")
            lengths = [None] * len(states) if mask is None or kind != "Seq2SeqLM" else mask.sum(1).tolist()
            seen[-1] += [
                output.logits[:, -1].numpy().copy(),
                [s[None, :n] for s, n in zip(states, lengths, strict=True)],
            ]
        return output

    model.prepare_inputs_for_generation, model.forward = note_contexts, note_logits
    model.generate(**{name: torch.tensor(array) for name, array in inputs.items()}, **options)
    return [row for step in seen for row in zip(*step, strict=True)]


def genai_whisper(folder, features, prompt, steps=6, **search):
    """For each step, the beams' logits and the tokens then chosen."""
    import onnxruntime_genai as og

    generator, inputs = _generator(folder, **search), og.NamedTensors()
    inputs["audio_features"], inputs["input_ids"] = features, np.array([prompt], np.int32)
    generator.set_inputs(inputs)
    return _steps(generator, steps)
