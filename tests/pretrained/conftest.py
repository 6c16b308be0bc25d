import pytest


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    from encoders import write_text_encoder

    return write_text_encoder(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def image_encoder(tmp_path_factory):
    from encoders import write_image_encoder

    return write_image_encoder(tmp_path_factory.mktemp("image"))
