import numpy as np
import pytest

from ngm_onnx import build_index_from_ids
from ngm_onnx.corpus.overlap import PASSAGE, Overlap

LONG, SHORT, TINY = [*range(100, 400)], [*range(400, 415)], [*range(420, 425)]
NEW = [*range(500, 600)]


@pytest.fixture
def new_parts(word_tokenizer, tmp_path):
    documents = [("", ids) for ids in (LONG, SHORT, TINY)]
    overlap = Overlap(build_index_from_ids(documents, word_tokenizer(600), tmp_path / "index"))
    return lambda ids: [part.tolist() for part in overlap.new_parts(np.array(ids))]


def test_a_document_that_the_corpus_holds_goes_whole(new_parts):
    assert new_parts(LONG) == new_parts(LONG[7:12]) == new_parts([]) == []


def test_a_passage_is_found_wherever_it_lies_and_a_phrase_stays(new_parts):
    for before in range(PASSAGE, 2 * PASSAGE):
        assert new_parts(NEW[:before] + LONG[9 : 9 + PASSAGE] + NEW) == [NEW[:before], NEW]
        phrase = NEW[:before] + LONG[9 : 8 + PASSAGE] + TINY + NEW
        assert new_parts(phrase) == [phrase]
    assert new_parts(LONG[:PASSAGE] + NEW + LONG[-PASSAGE:]) == [NEW]


def test_an_edited_copy_and_short_documents_in_one_file_go_too(new_parts):
    assert new_parts([*LONG[:100], 5, *LONG[100:130], 6, *LONG[130:]]) == []
    assert new_parts([*SHORT, 5] * 9) == []
