"""An image that its processor would blow up is an empty cell, but not for a finished model."""

import json

import numpy as np
import pandas as pd
import transformers

from flower_raco import Job
from flower_raco.core.encoders.images import synthetic_image
from flower_raco.core.records.encoding import ParsedTable
from flower_raco.inspection.embedding import OwnerEmbedder, PredictionEmbedder

from encoders import SIZES


def test_a_strip_is_left_out_of_training_alone_even_if_predicting_has_cached_it(tmp_path):
    config = transformers.Dinov2Config(**SIZES, image_size=224, patch_size=112)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 224},
        "do_center_crop": False,
    }
    (tmp_path / "dino" / "preprocessor_config.json").write_text(json.dumps(processor))
    data = {"label": "y", "classes": [0, 1], "columns": {"x": {"image": str(tmp_path / "dino")}}}
    schema = Job(data=data, privacy={"epsilon": 1.0, "delta": 1e-5}).data
    # The second is processed to 224 by 5,600 pixels, and the third to 224 by 4,480.
    rows = pd.DataFrame(
        {"x": [synthetic_image(30, 40), synthetic_image(4, 100), synthetic_image(5, 100)], "y": 0}
    )

    def embedded(table, cache, kind=OwnerEmbedder):
        return ParsedTable(table, schema, kind(cache=cache)).column("x")

    embedded(
        rows, None
    )  # The encoder now has the cache key of training, which it must not pass on.
    predicting = embedded(rows, tmp_path / "cache", PredictionEmbedder)
    training = embedded(rows, tmp_path / "cache")
    assert predicting.any(axis=1).tolist() == [True, True, True]
    assert training.any(axis=1).tolist() == [True, False, True]
    np.testing.assert_array_equal(training[[0, 2]], predicting[[0, 2]])
    np.testing.assert_array_equal(training[[0, 2]], embedded(rows.iloc[[0, 2]], None))
