"""Published kernel libraries, audited unedited."""

import pytest

from tests.audit.scripts import (
    AUDITS_SCRIPTS,
    HERE,
    SLOW,
    audit,
    audit_beside_cuobjdump,
    audit_suite,
    kernels_of,
    launches_in,
    misplaced,
    work_of,
)

pytestmark = AUDITS_SCRIPTS


@SLOW
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_liger_kernels_are_read(target, tmp_path):
    script = HERE / "libraries" / "liger.py"
    if target == "gfx942":
        kernels = kernels_of(audit(script, tmp_path, target))
    else:
        kernels = audit_beside_cuobjdump(script, tmp_path, target)
    assert len(kernels) >= 9
    assert not misplaced(kernels)

    def widest(name):
        return max(each["bits"] for each in kernels[name]["accesses"] if each["kind"] == "store")

    assert widest("_rms_norm_forward_kernel") == widest("_swiglu_backward_kernel") == 128
    assert widest("liger_cross_entropy_kernel") < 128


@SLOW
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("suite", "operators"), [("liger_suite.py", 15), ("fla_suite.py", 5)])
def test_every_operator_is_followed_to_its_end(suite, operators, tmp_path):
    tests = work_of(audit_suite(HERE / "libraries" / suite, tmp_path, "sm_90"))
    assert [(bool(work["kernels"]), work["stop"]) for work in tests.values()] == [(True, None)] * operators


@SLOW
def test_flashoptims_adamw_is_followed(tmp_path):
    work = work_of(audit(HERE / "libraries" / "flashoptim_adamw.py", tmp_path, "sm_90"))["script"]
    assert (launches_in(work)["_triton_adam_kernel"], work["stop"]) == (4, None)  # two tensors, two steps
