"""Tiny encoders with random weights, and tables of text and images for them."""

from io import BytesIO

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

WORDS = {"no": ["calm", "well", "fine", "rest"], "yes": ["pain", "fever", "cough", "weak"]}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS["no"], *WORDS["yes"]]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert_config(**more):
    sizes = {"vocab_size": len(VOCABULARY), "intermediate_size": 48, "max_position_embeddings": 24}
    return transformers.BertConfig(**SIZES | sizes | more)


def tokenizer():
    return transformers.BertTokenizer({word: at for at, word in enumerate(VOCABULARY)})


def write_text_encoder(folder, seed=0):
    torch.manual_seed(seed)
    transformers.BertModel(bert_config()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def write_image_encoder(folder):
    """A classifier's files, which lack the weights of the plain model's pooler."""
    torch.manual_seed(0)
    sizes = {"image_size": 8, "patch_size": 4, "intermediate_size": 48, "initializer_range": 0.3}
    config = transformers.ViTConfig(**SIZES, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}'
    )
    return str(folder)


def write_masking_encoder(folder):
    """ViT-MAE, which hides a random part of each image in eval mode too."""
    write_image_encoder(folder)
    config = transformers.ViTMAEConfig(**SIZES, image_size=8, patch_size=2, intermediate_size=48)
    transformers.ViTMAEModel(config).save_pretrained(folder)
    return str(folder)


def notes(rows, seed=0):
    """Each note has a few words of its label, so many notes occur more than once."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(list(WORDS), rows, p=[0.7, 0.3])
    texts = [" ".join(rng.choice(WORDS[label], rng.integers(1, 4))) for label in labels]
    return pd.DataFrame({"note": texts, "sex": rng.choice(["F", "M"], rows), "y": labels})


def png(pixels):
    Image.fromarray(pixels).save(content := BytesIO(), "PNG")
    return content.getvalue()


def scan(label, number):
    """Bright on the left for one label, and on the right for the other."""
    pixels = np.random.default_rng(number).integers(80, size=(12, 12), dtype=np.uint8)
    pixels[:, :6] += np.uint8(170)
    return png(pixels if label == "yes" else pixels[:, ::-1].copy())
