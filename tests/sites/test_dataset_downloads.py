"""The loaders' downloads, against synthetic files on a server on loopback."""

import gzip
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import folktables
import numpy as np
import pandas as pd
import pytest

from flower_raco import fit
from simulations import images, sources, tables


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Returns where to write the file that a publisher serves at an address."""
    root = tmp_path / "served"
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)
    )
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    addresses = {
        name: f"http://127.0.0.1:{server.server_port}/{name}/" for name in sources.PUBLISHERS
    }
    monkeypatch.setattr(sources, "PUBLISHERS", addresses)
    monkeypatch.setenv("FLOWER_RACO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FLOWER_RACO_DATA", raising=False)

    def place(address):
        (root / address).parent.mkdir(parents=True, exist_ok=True)
        return root / address

    yield place
    server.shutdown()
    server.server_close()


def numbers(columns, rows=40, seed=0):
    return pd.DataFrame(
        np.random.default_rng(seed).integers(0, 2, (rows, len(columns))), columns=columns
    )


def zipped(path, name, frame):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, frame.to_csv(index=False))


def trains(table):
    job = {"data": table.data, "privacy": {"epsilon": 1.0, "delta": 1e-5}, "strategy": {"steps": 1}}
    return fit(job, table.sites).report["sites"]


def test_uci_tables_are_downloaded_once(publish):
    folder = "uci/ml/machine-learning-databases"
    for seed, name in enumerate(("cleveland", "hungarian", "switzerland", "va")):
        rows = numbers(range(14), seed=seed).astype(object)
        rows.iloc[0, 4] = "?"
        rows.to_csv(
            publish(f"{folder}/heart-disease/processed.{name}.data"), header=False, index=False
        )
    numbers(["ID", *(f"X{n}" for n in range(1, 24)), "Y"]).to_csv(
        publish("uci/static/public/350/data.csv"), index=False
    )
    voices = publish(f"{folder}/parkinsons/telemonitoring/parkinsons_updrs.data")
    (numbers(["subject#", "sex", "age", "total_UPDRS"]) * 50).to_csv(voices, index=False)
    loaders = tables.heart_hospitals, tables.credit_default, tables.parkinsons
    assert [trains(load.__wrapped__()) for load in loaders] == [4, 1, 1]
    voices.unlink()
    assert len(tables.parkinsons.__wrapped__().test) == 10


def test_heart_and_images_are_downloaded(publish):
    schema = tables._data_of(tables.JOBS / "heart-false-negatives.toml")
    address = "kaggle/alexteboul/heart-disease-health-indicators-dataset"
    zipped(publish(address), "heart.csv", numbers([schema["label"], *schema["columns"]]))
    assert len(tables.heart.__wrapped__().sites[0]) == 30
    for name in ("mnist", "fashion_mnist"):
        for part in ("train", "t10k"):
            publish(f"{name}/{part}-images-idx3-ubyte.gz").write_bytes(
                gzip.compress(bytes(16) + b"\xff" * 784 * 200)
            )
            publish(f"{name}/{part}-labels-idx1-ubyte.gz").write_bytes(
                gzip.compress(bytes(8) + bytes(range(10)) * 20)
            )
    skewed, fashion = images.skewed_mnist.__wrapped__(14), images.fashion_mnist.__wrapped__()
    assert skewed.training.tensors[1].bincount().tolist() == [20] * 8 + [2, 20]
    assert (len(skewed.test), fashion.test[0][0].sum()) == (200, 784)


def test_the_census_is_read_through_folktables(publish):
    people = numbers([*folktables.ACSEmployment.features, "ESR"]).astype(object)
    people.loc[:9, "MIL"] = None
    zipped(publish("census/2018/1-Year/csv_pwy.zip"), "psam_p56.csv", people)
    zipped(publish("census/2018/1-Year/csv_pak.zip"), "psam_p02.csv", people.assign(AGEP=1))
    zipped(publish("census/2016/1-Year/csv_pwy.zip"), "ss16pwy.csv", people)
    zipped(publish("census/2019/1-Year/csv_pwy.zip"), "psam_p56.csv", people.drop(columns="RELP"))
    table = tables.acs("ACSEmployment", ["WY", "AK"])
    assert (trains(table), table.test["MIL"].isna().sum()) == (2, 4)
    assert tables.acs("ACSEmployment", ["WY"], 2016).data == table.data
    with pytest.raises(sources.Unavailable, match="2019 has no column RELP"):
        tables.acs("ACSEmployment", ["WY"], 2019)
    with pytest.raises(sources.Unavailable, match=r"csv_pvt\.zip.*FLOWER_RACO_DATA"):
        tables.acs("ACSEmployment", ["VT"])
