"""Example inputs in the forms that people save them in."""

import numpy as np
import pytest

import tvm_acl_fusion as acl
from tvm_acl_fusion.accuracy.samples import read_samples
from tvm_acl_fusion.runtime.signature import TensorSpec

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 5, 6)).astype("float32")
IMAGE, COUNT = TensorSpec("input", (1, 3, 5, 6), "float32"), TensorSpec("count", (1,), "int64")
FORMS = {
    "named": lambda path: np.savez(path, input=IMAGES),
    "float64": lambda path: np.savez(path, input=IMAGES.astype(">f8")),
    "with labels": lambda path: np.savez_compressed(path, images=IMAGES, labels=np.arange(4)),
    "no batch axis": lambda path: np.savez(path, *IMAGES),
    "stacked batches": lambda path: np.savez(path, IMAGES[:, None]),
}


def assert_images(source, spec=IMAGE):
    samples = [feeds["input"] for feeds in read_samples(source, [spec])]
    np.testing.assert_array_equal(samples, IMAGES[:, None], strict=True)


@pytest.mark.parametrize("spec", [IMAGE, TensorSpec("input", ("n", 3, "h", "w"), "float32")], ids=["fixed", "free"])
@pytest.mark.parametrize("form", FORMS)
def test_files(form, spec, tmp_path):
    FORMS[form](tmp_path / "inputs.npz")
    assert_images(tmp_path / "inputs.npz", spec)


def test_a_folder_with_other_files_in_it(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(IMAGES[0]))
    np.savez(tmp_path / "b.npz", IMAGES[1:])
    (tmp_path / "._a.npy").write_text("a resource fork")
    (tmp_path / "notes.txt").write_text("")
    assert_images(str(tmp_path))


def test_objects():
    for source in IMAGES, iter(IMAGES), {"input": IMAGES}, [{"x": x} for x in IMAGES], [(IMAGES, np.arange(4))]:
        assert_images(source)


def test_several_inputs_match_by_name_or_by_shape():
    for arrays in {"count": np.arange(4), "input": IMAGES}, {"a": np.arange(4.0), "b": IMAGES}:
        samples = list(read_samples(arrays, [IMAGE, COUNT]))
        assert [x["count"].tolist() for x in samples] == [[0], [1], [2], [3]] and samples[0]["count"].dtype == "int64"
        np.testing.assert_array_equal(samples[3]["input"], IMAGES[3:])


@pytest.mark.parametrize(
    ("source", "others", "cause"),
    [
        (IMAGES.transpose(0, 2, 3, 1), [], r"has the shape \(1, 3, 5, 6\).*\(4, 5, 6, 3\); move the channels"),
        (IMAGES.astype("uint8"), [], "uint8 pixels"),
        (IMAGES * np.nan, [], "NaN"),
        (IMAGES.astype("str"), [], "not real numbers"),
        (IMAGES[:0], [], "no inputs"),
        ([], [], "no inputs"),
        (None, [], "not NoneType"),
        ("absent.npy", [], "cannot read absent.npy"),
        ({"a": IMAGES, "b": IMAGES}, [TensorSpec("other", (1, 3, 5, 6), "float32")], "which array is which input"),
        ({"input": IMAGES, "count": np.arange(3)}, [COUNT], "different numbers"),
        ({"input": IMAGES, "count": np.arange(4) / 2}, [COUNT], "cannot hold"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(source, others, cause):
    with pytest.raises(acl.InputError, match=cause):
        list(read_samples(source, [IMAGE, *others]))
