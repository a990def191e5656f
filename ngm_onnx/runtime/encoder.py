"""The encoder of an encoder-decoder. No pass touches it."""

import numpy as np

from ngm_onnx.decoder import flow
from ngm_onnx.decoder.files import ModelFiles, dig
from ngm_onnx.errors import NgmError, refusing
from ngm_onnx.runtime.feeds import Encoded
from ngm_onnx.runtime.providers import open_session

STATES = "encoder_hidden_states"
_MASK = "attention_mask"


class Encoder:
    def __init__(self, decoder: ModelFiles, device: str = "cpu") -> None:
        if not (found := decoder.encoders()):
            raise NgmError(
                f"{decoder.graph} is half of an encoder-decoder, and no encoder_model.onnx is beside it"
            )
        self._files, model = decoder, found[0].load()
        self._inputs = flow.required_inputs(model.graph)
        self.source = next(value for name, value in self._inputs.items() if name != _MASK)
        """The input that takes ids, or the features of a sound or an image."""
        outputs = [str(value.name) for value in model.graph.outputs]
        states = next(name for name in outputs if not name.startswith("present"))
        # GenAI's encoder makes the decoder's cross-attention cache too.
        self._names = [STATES if name == states else name.replace("present", "past") for name in outputs]
        self._session = open_session(model, device)

    @property
    def takes_text(self) -> bool:
        return not flow.dtype_of(self.source).is_floating_point()

    def of_noise(self) -> Encoded:
        """Of a seeded random source, for a check that needs no real one."""
        rng, sound = np.random.default_rng(0), self._files.config("preprocessor_config.json")
        if self.takes_text:
            return self(rng.integers(3, 100, (1, 7)))
        image = dig(self._files.config("config.json"), "encoder", "image_size") or 224
        usual = {
            2: [16_000],
            3: [sound.get("feature_size", 80), sound.get("nb_max_frames", 3000)],
            4: [3, *np.broadcast_to(image, 2)],
        }[flow.rank_of(self.source) or 3]
        shape = [flow.static_dim(self.source, axis) or size for axis, size in enumerate(usual, 1)]
        return self(rng.normal(0, 0.5, (1, *shape)))

    def __call__(self, source: np.ndarray) -> Encoded:
        """Of a batch with no padding."""
        mask = np.ones(source.shape[:2], np.int64)
        feeds = {
            name: np.asarray(mask if name == _MASK else source, flow.dtype_of(value).numpy())
            for name, value in self._inputs.items()
        }
        with refusing("ONNX Runtime failed to run the encoder"):
            outputs = self._session.run(None, feeds)
        return dict(zip(self._names, outputs, strict=True)) | {f"encoder_{_MASK}": mask}
