"""The boosters' model files."""

import json
import os
import stat
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from boosting_cases import FAST, NAMES, TASK, X, Y, counts, each_library, table
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from convfy import lightgbm, xgboost
from convfy._estimators.boosting import model_file
from convfy.entropies import Tsallis
from convfy.tasks import CostMatrix, Ordinal, Reject, TopK

FOLDER = Path(__file__).parents[1] / "data"
each_format = pytest.mark.parametrize("version", [1, 2])


def stored(module, version):
    return FOLDER / f"{module.__name__.rpartition('.')[2]}_format_{version}.model"


def assert_refused(module, content, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{path.name} is cut, damaged or not a model file"):
        module.BoostedClassifier.load_model(path)


@each_library
@pytest.mark.parametrize(
    "task",
    [
        None,
        Reject(0.2),
        TopK(2),
        Ordinal(levels=NAMES),
        CostMatrix(TASK.costs[:, :2] + 0.1, NAMES, [0, "x=1"]),
    ],
    ids=repr,
)
def test_the_model_file_loses_nothing_and_is_the_librarys_own(module, task, tmp_path):
    (frame, y), path = table(), tmp_path / "model.json"
    model = module.BoostedClassifier(task, strength=2, entropy=Tsallis(), max_depth=3, **FAST)
    model.fit(frame, y).save_model(path)
    loaded = module.BoostedClassifier.load_model(path)
    assert loaded.get_params() == model.get_params()
    assert loaded.feature_names_in_.tolist() == frame.columns.tolist()
    for method in ("predict", "predict_proba", "decision_function"):
        assert_array_equal(
            getattr(loaded, method)(frame), getattr(model, method)(frame), strict=True
        )
    native = (lgb.Booster if module is lightgbm else xgb.Booster)(model_file=path)
    assert (native.current_iteration() if module is lightgbm else native.num_boosted_rounds()) == 10


@each_library
@each_format
def test_a_stored_file_opens(module, version):
    model = module.BoostedClassifier.load_model(stored(module, version))
    predictions = json.loads((FOLDER / f"format_{version}_predictions.json").read_text())
    expected = predictions[module.__name__.rpartition(".")[2]]
    assert model.predict(table()[0][:7]).tolist() == expected["predict"]
    assert_allclose(model.predict_proba(table()[0][:7]), expected["predict_proba"], atol=1e-6)


@each_library
def test_files_that_cannot_be_read_or_written_are_refused(module, tmp_path, monkeypatch):
    model, path = module.BoostedClassifier(**FAST).fit(X, Y), tmp_path / "model.json"
    model.booster_.save_model(path)
    with pytest.raises(ValueError, match="not written by BoostedClassifier"):
        model.load_model(path)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 3)
        model.save_model(path)
    with pytest.raises(ValueError, match="has format version 3"):
        model.load_model(path)
    before = path.read_bytes()
    with pytest.raises(TypeError, match="pickle this model instead"):
        model.set_params(task=type("Own", (Reject,), {})(0.2)).fit(X, Y).save_model(path)
    assert path.read_bytes() == before


def test_xgboost_of_format_1_still_reads_the_sparse_matrix_that_it_was_fitted_on(tmp_path):
    (features, y), path = counts(), tmp_path / "model"
    model = xgboost.BoostedClassifier.load_model(FOLDER / "xgboost_format_1_sparse.model")
    model.save_model(path)
    for loaded in (model, model.load_model(path)):
        assert_array_equal(loaded.predict(sparse.csr_matrix(features)), y)


@each_library
def test_a_save_that_runs_out_of_room_leaves_the_old_file(module, tmp_path):
    resource = pytest.importorskip("resource")
    model, path = module.BoostedClassifier(**FAST).fit(X, Y), tmp_path / "model"
    model.save_model(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            model.save_model(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_saving_follows_a_link_and_keeps_permissions(tmp_path):
    model = lightgbm.BoostedClassifier.load_model(stored(lightgbm, 1))
    real, link, new, plain = (tmp_path / name for name in ("real", "link", "new", "plain"))
    real.touch()
    real.chmod(0o640)
    link.symlink_to(real)
    plain.touch()
    for path in (link, new):
        model.save_model(path)
    assert link.is_symlink()
    assert real.read_bytes() == new.read_bytes()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert new.stat().st_mode == plain.stat().st_mode


def test_a_file_that_may_not_be_written_is_not_replaced(tmp_path, monkeypatch):
    model, path = lightgbm.BoostedClassifier.load_model(stored(lightgbm, 1)), tmp_path / "model"
    path.write_text("kept")
    path.chmod(0o444)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    with pytest.raises(PermissionError, match="model"):
        model.save_model(path)
    assert path.read_text() == "kept"


@each_library
@each_format
def test_an_empty_or_cut_file_is_refused(module, version, tmp_path):
    content = stored(module, version).read_bytes()
    for end in [*range(0, len(content) - 30, 29), len(content) - 30]:
        assert_refused(module, content[:end], tmp_path / "model")


@each_library
@pytest.mark.parametrize("name", ["model", "model.json"])
def test_any_changed_byte_is_noticed(module, name, tmp_path):
    path = tmp_path / name
    module.BoostedClassifier(n_estimators=2, max_depth=2).fit(X, Y).save_model(path)
    content = path.read_bytes()
    mark = content.index(b"convfy-sha256-")
    for place in np.random.default_rng(0).integers(len(content), size=150):
        if not mark <= place < mark + 78:  # without its checksum the model itself is still whole
            damaged = bytearray(content)
            damaged[place] ^= 1
            assert_refused(module, damaged, path)


@each_library
def test_the_other_librarys_file_is_refused(module, tmp_path):
    other = xgboost if module is lightgbm else lightgbm
    assert_refused(module, stored(other, 2).read_bytes(), tmp_path / "model")


@each_format
def test_windows_line_ends_do_not_matter(version, tmp_path):
    path, load = tmp_path / "model.txt", lightgbm.BoostedClassifier.load_model
    path.write_bytes(stored(lightgbm, version).read_bytes().replace(b"\n", b"\r\n"))
    frame, _ = table()
    expected = load(stored(lightgbm, version)).decision_function(frame)
    assert_array_equal(load(path).decision_function(frame), expected)
