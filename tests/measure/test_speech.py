"""`generate`, `eval` and `tune` with an encoder-decoder."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

import ngm_onnx
from ngm_onnx import NgmError
from ngm_onnx.cli import main
from ngm_onnx.generation import audio
from ngm_onnx.generation.rules import Rules
from ngm_onnx.measure.clips import Words, read_manifest
from ngm_onnx.measure.statistics import over_counts
from ngm_onnx.measure.tune import fitting
from ngm_onnx.measure.tune.evidence import Observer
from ngm_onnx.passes.corpus.scorer import default_weights
from ngm_onnx.passes.settings import Network
from ngm_onnx.runtime.encoder import Encoder
from tests import zoo
from tests.parity import log_softmax, pytorch
from tests.speech import TEXT, heard, sound, transformed
from tests.zoo.seq2seq import END, TIMESTAMP, TRANSCRIPT


@pytest.fixture(autouse=True)
def short_transcripts(monkeypatch):
    monkeypatch.setattr("ngm_onnx.generation.loop._NEW_TOKENS_OF_SPEECH", 12)


def write_manifest(folder, texts):
    for number in range(len(texts)):
        soundfile.write(folder / f"{number}.wav", sound(1, number), 16_000)
    lines = (json.dumps({"audio": f"{number}.wav", "text": text}) for number, text in enumerate(texts))
    (folder / "clips.jsonl").write_text("\n".join(lines))
    return folder / "clips.jsonl"


@pytest.mark.parametrize(("form", "language"), [("optimum", None), ("optimum", "de"), ("genai-fp32", "EN")])
def test_a_transcript_is_that_of_transformers(tmp_path, form, language):
    soundfile.write(tmp_path / "a.wav", samples := sound(2), 16_000, "FLOAT")
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=16_000, return_tensors="pt")
    marks = [0, 1, 2, *range(END + 1, pytorch("whisper-even").config.vocab_size)]
    options = {"language": language and language.lower(), "task": "transcribe", "suppress_tokens": marks}
    wanted = pytorch("whisper-even").generate(features.input_features, max_new_tokens=12, **options)
    found = ngm_onnx.generate(zoo.model("whisper-even", form).parent, tmp_path / "a.wav", language=language)
    assert found.token_ids == wanted[0].tolist()


@pytest.mark.parametrize("arch", ["t5", "bart", "trocr"])
def test_a_text_or_an_image_gives_what_it_does_in_transformers(tmp_path, arch):
    from PIL import Image

    source, checkpoint = "the cat sat", zoo.checkpoint(arch)
    inputs = torch.tensor([transformers.AutoTokenizer.from_pretrained(checkpoint).encode(source)])
    if arch == "trocr":
        image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 50, 3), np.uint8))
        image.save(source := tmp_path / "line.png")
        inputs = transformers.ViTImageProcessor.from_pretrained(checkpoint)(
            image, return_tensors="pt"
        ).pixel_values
    wanted = pytorch(arch).generate(inputs, max_new_tokens=8, use_cache=False)[0, 1:].tolist()
    assert ngm_onnx.generate(zoo.model(arch).parent, source, max_new_tokens=8).token_ids == wanted


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 16_000, 1), ("b.FLAC", 44_100, 2)])
def test_a_long_sound_is_cut_in_its_pauses_and_nothing_is_lost(tmp_path, name, rate, channels):
    samples = sound(70, rate=rate)
    samples[25 * rate : 26 * rate] = samples[51 * rate : 52 * rate] = 0
    soundfile.write(tmp_path / name, np.stack([samples] * channels, 1), rate)
    ends = np.cumsum([len(window) for window in audio.windows(tmp_path / name)]) / 16_000
    np.testing.assert_allclose(ends, [25.5, 51.5, 70], atol=0.5)
    assert abs(ends[-1] - 70) < 1e-3
    found = ngm_onnx.generate(zoo.model("whisper").parent, tmp_path / name)
    assert (len(found.token_ids), found.prompt_tokens) == (3 * 12, 3 * (len(TRANSCRIPT) - 1))
    assert found.token_ids[0] >= TIMESTAMP and "<|" not in found.text


def test_bad_sounds_and_languages(tmp_path):
    generator = ngm_onnx.Generator(zoo.model("whisper").parent)
    (tmp_path / "text.wav").write_text("no sound")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16_000)
    soundfile.write(tmp_path / "good.wav", sound(1), 16_000)
    for name, options, reason in [
        ("none.wav", {}, "no audio file"),
        ("text.wav", {}, "cannot read .* as WAV"),
        ("empty.wav", {}, "holds no sound"),
        ("good.wav", {"language": "xx"}, "the model has en de"),
    ]:
        with pytest.raises(NgmError, match=reason):
            generator.generate(tmp_path / name, **options)
    with pytest.raises(NgmError, match="for speech models"):
        ngm_onnx.evaluate_speech(zoo.model("t5").parent, write_manifest(tmp_path, ["a", "b"]))


def test_words_are_compared_as_whispers_paper_does(tmp_path):
    words, said = (
        Words(tmp_path, "en"),
        ["He takes 20 mg of Warfarin, I'm told.", "warfarin and warfarin", ""],
    )
    written = ["he takes twenty mg of war fairing i am told", "warfarin", "thank you"]
    assert words.errors(said, written).tolist() == [2, 2, 2]
    assert words.terms_missed(["WARFARIN", "20 mg"], said, written).tolist() == [1, 1, 0]
    assert (
        words.corrected("He takes, war fairing daily!", "he takes Warfarin daily")
        == " He takes, Warfarin daily!"
    )
    assert Words(tmp_path, "zh").errors(["今天天气好"], ["今天天汽好"]).tolist() == [1]


def test_the_interval_of_a_rate_holds_the_truth_as_often_as_it_says():
    rng, held = np.random.default_rng(0), 0
    for _ in range(100):
        lengths = rng.integers(3, 30, 60)
        found = over_counts(rng.binomial(lengths, 0.08), rng.binomial(lengths, 0.1), lengths)
        held += found.low <= -0.02 <= found.high
    assert 90 <= held < 100


def test_eval_counts_each_sides_errors_and_leaves_out_what_the_corpus_holds(tmp_path, capsys):
    source, model = (
        zoo.model("whisper").parent,
        transformed(zoo.model("whisper").parent, tmp_path, strength=4).folder,
    )
    write_manifest(tmp_path, [""] * 6)
    ours, theirs = (
        [g.generate(tmp_path / f"{n}.wav", language="en").text for n in range(6)]
        for g in map(ngm_onnx.Generator, (model, source))
    )
    ours[0] += " metformin"
    manifest, words = write_manifest(tmp_path, [*ours, TEXT]), Words(model, "en")
    assert main(["eval", str(model), "--audio", str(manifest), "--language", "en", "--json"]) == 0
    found, count = json.loads(capsys.readouterr().out), sum(len(words.of(text)) for text in ours)
    assert (found["clips"], found["corpus_clips"], found["words"]) == (6, 1, count)
    assert (found["wer"], found["terms_said"], found["terms_missed"]) == (1 / count, 1, 1)
    assert found["missed"] == {"metformin": 1}
    assert found["base_wer"] == words.errors(ours, theirs).sum() / count > 0.3
    assert found["verdict"] == "better"
    assert ngm_onnx.evaluate_speech(source, manifest, base=model, language="en").difference.mean > 0.1
    assert main(["eval", str(model), "--audio", str(manifest)]) == 0
    assert "terms missed, of 1" in capsys.readouterr().out


def test_a_manifest_as_people_save_it(tmp_path):
    clean = read_manifest(path := write_manifest(tmp_path, ["a b", "c"]))
    path.write_text(
        "\n" + path.read_text().replace("audio", "Audio").replace("\n", "\n\n"), "utf-8-sig", newline="\r\n"
    )
    assert read_manifest(path) == clean
    for line, reason in [
        ('{"audio": "9.wav", "text": ""}', "no audio file"),
        ('{"text": 1}', "not like"),
        ("[", "not like"),
    ]:
        path.write_text(f"\n{line}")
        with pytest.raises(NgmError, match=f"line 2: .*{reason}"):
            read_manifest(path)


def test_tuning_sees_the_losses_that_the_graph_gives(tmp_path, monkeypatch):
    monkeypatch.setattr("ngm_onnx.passes.corpus.speech.REACH", 99.0)  # the fit knows of no limit
    source, tokens = zoo.model("whisper").parent, np.random.default_rng(0).integers(3, 60, 500)
    index, ids = (
        ngm_onnx.build_index_from_ids([("a", tokens)], source, tmp_path / "i"),
        np.array([*TRANSCRIPT, *tokens[:20], END]),
    )
    memory = ngm_onnx.CorpusPass(index, hears=True)
    graph = log_softmax(
        heard(ngm_onnx.transform(source, tmp_path / "out", ngm=False, passes=[memory]).folder, ids)
    )
    observer = Observer(source, None, memory)
    seen = observer.observe(ids, Encoder(observer.runner.files).of_noise(), len(TRANSCRIPT))
    losses = fitting.losses(seen, default_weights(Network.SPEECH))
    np.testing.assert_allclose(losses, -graph[np.arange(3, len(ids) - 1), ids[4:]], atol=1e-3)
    assert np.abs(losses - seen.base_losses).max() > 0.2


def test_tune_writes_a_recipe_that_transform_takes(tmp_path, capsys):
    source, manifest = str(zoo.model("whisper").parent), str(write_manifest(tmp_path, [TEXT[:40]] * 12))
    (corpus := tmp_path / "corpus.txt").write_text(TEXT)
    recipe = tmp_path / "recipe.toml"
    arguments = [
        "tune",
        source,
        "--corpus",
        str(corpus),
        "--audio",
        manifest,
        "-o",
        str(recipe),
        "--language=en",
    ]
    assert main([*arguments, "--json"]) == 0
    done = json.loads(capsys.readouterr().out)
    assert (done["fitted_clips"], done["held_out_clips"]) == (8, 4)
    kept = ngm_onnx.Recipe.read(recipe).corpus
    assert (
        done["verdict"] == "worse"
        if kept.is_off
        else (kept == default_weights(Network.SPEECH)) == (done["wer"] >= done["default_wer"])
    )
    assert transformed(source, tmp_path, recipe=recipe, terms=None).memory.ngm is None
    assert main([*arguments, "--force"]) == 0 and "default weights" in capsys.readouterr().out
    with pytest.raises(NgmError, match="has 3 clips; it takes 12"):
        ngm_onnx.tune_speech(source, write_manifest(tmp_path, ["a"] * 3), corpus=corpus)


def test_the_perplexity_of_targets_is_that_of_transformers(tmp_path):
    pairs = [
        ("a cat", "the cat sat at home"),
        ("he takes", "he takes warfarin at home"),
        ("held", TEXT),
        ("", "x"),
    ]
    (path := tmp_path / "pairs.csv").write_text("in,out\n" + "".join(f'{a},"{b}"\n' for a, b in pairs))
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(zoo.checkpoint("t5")), []
    for source, target in pairs[:2]:
        labels = torch.tensor([[*tokenizer.encode(target), 2]])
        losses += [
            pytorch("t5")(torch.tensor([tokenizer.encode(source)]), labels=labels).loss.item()
        ] * labels.numel()
    model = transformed(zoo.model("t5").parent, tmp_path, terms=None).folder
    found = ngm_onnx.evaluate(model, path, fields=["in", "out"])
    assert (found.tokens, found.corpus_tokens) == (len(losses), len(tokenizer.encode(TEXT)))
    assert found.base_perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-4)
    assert found.perplexity < 0.8 * found.base_perplexity
    with pytest.raises(NgmError, match="SOURCE,TARGET"):
        ngm_onnx.evaluate(model, path, fields=["out"])


def test_a_long_source_is_cut_and_a_plain_text_is_refused(tmp_path):
    (path := tmp_path / "pairs.jsonl").write_text(
        json.dumps({"source": TEXT * 30, "target": "he is at home"})
    )
    assert ngm_onnx.evaluate(zoo.model("bart").parent, path).tokens > 5
    assert ngm_onnx.evaluate(zoo.model("t5").parent, [path], window=2).tokens == 1
    (tmp_path / "a.txt").write_text(TEXT)
    with pytest.raises(NgmError, match="judged on records"):
        ngm_onnx.evaluate(zoo.model("t5").parent, tmp_path / "a.txt")


def test_clips_with_no_words_or_in_the_corpus_are_not_judged(tmp_path):
    with pytest.raises(NgmError, match="no words"):
        ngm_onnx.evaluate_speech(
            zoo.model("whisper").parent, write_manifest(tmp_path, ["um", "[noise]"]), language="en"
        )
    texts = ["患者每天服用两次二甲双胍", "今天上午血压已经恢复正常"]
    (tmp_path / "corpus.txt").write_text("\n".join(texts), encoding="utf-8")
    with pytest.raises(NgmError, match="once the 2 whose text is in the corpus"):
        ngm_onnx.evaluate_speech(
            transformed(zoo.model("whisper").parent, tmp_path).folder, write_manifest(tmp_path, texts)
        )


def test_timestamps_follow_the_rules_of_transformers_but_a_begun_segment_is_written():
    settings = pytorch("whisper").generation_config
    theirs = transformers.WhisperTimeStampLogitsProcessor(settings, begin_index=0)
    ours, rng = Rules(*[np.array([TIMESTAMP - 1])] * 2, np.array([END]), TIMESTAMP), np.random.default_rng(0)
    written = []
    for _ in range(60):
        logits = rng.normal(0, 3, TIMESTAMP + 1501).astype("f")
        logits[END + 1 : TIMESTAMP] = -np.inf
        logits[TIMESTAMP:] -= 1 + np.arange(1501) / 500
        wanted = theirs(torch.tensor([written], dtype=int), torch.tensor(logits[None]))[0].numpy()
        if written and written[-1] >= TIMESTAMP and sum(token >= TIMESTAMP for token in written) % 2:
            wanted[END] = -np.inf
        np.testing.assert_array_equal(ours.apply(logits, written), wanted)
        written.append(int(np.where(np.arange(len(wanted)) == END, -np.inf, wanted).argmax()))
        if written[-1] > TIMESTAMP + 1400:
            break
    assert sum(token >= TIMESTAMP for token in written) > 4 and min(written) < END
