import pytest

from seamline.errors import IncompatibleBundleError
from seamline.runtime.compatibility import check_compatible
from seamline.schema.device import Device
from seamline.schema.manifest import Toolchain


def check(installed="10.13.3.9", gpu="sm89", **settings):
    built = Toolchain(
        backend="tensorrt", version="10.13.3.9", capabilities=("sm89",), loads_on="", **settings
    )
    try:
        check_compatible(built, installed, Device(name="Card", capability=gpu, memory_bytes=1, driver="13.0"))
    except IncompatibleBundleError as error:
        return error.detail
    return None


@pytest.mark.parametrize(
    ("installed", "exactly", "compatibly"),
    [
        ("10.13.3.9", True, True),
        ("10.13.3.9.post1", True, True),
        ("10.16.0.72", False, True),
        ("10.9.0.34", False, False),
        ("11.0.0.114", False, False),
        (None, False, False),
    ],
)
def test_versions_that_load(installed, exactly, compatibly):
    assert (not check(installed), not check(installed, version_compatible=True)) == (exactly, compatibly)


@pytest.mark.parametrize(
    ("gpu", "exactly", "compatibly"),
    [("sm89", True, True), ("sm80", False, True), ("sm120", False, True), ("sm75", False, False)],
)
def test_gpus_that_load(gpu, exactly, compatibly):
    assert (not check(gpu=gpu), not check(gpu=gpu, hardware_compatible=True)) == (exactly, compatibly)


def test_a_refusal_names_both_sides():
    assert "built with TensorRT 10.13.3.9, and this machine has TensorRT 11.0.0.114" in check("11.0.0.114")
    assert "built for sm89, and this machine has Card (sm90)" in check(gpu="sm90")


def test_the_cause_can_be_told_without_the_remedy():
    built = Toolchain(backend="tensorrt", version="10.13.3.9", capabilities=("sm89",), loads_on="")
    with pytest.raises(IncompatibleBundleError) as raised:
        check_compatible(built, "10.13.3.9", None)
    assert raised.value.cause == "The engines were built for sm89, and this machine has no GPU."
    assert raised.value.detail.startswith(f"{raised.value.cause} Use such a GPU")
