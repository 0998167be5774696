"""Python runs this in every process that a test starts. It makes engines and ranks as patient as the test's own."""

import sys

if {"kvrelay.llm.engine_process", "kvrelay.llm.ranks"} & set(sys.orig_argv):
    from tests.support.patience import be_patient

    be_patient(setattr)
