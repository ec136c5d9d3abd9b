import pytest

from harness.protocols.outcome import Outcome
from harness.verify.evidence import Symptom, probe_symptom
from harness.verify.probes import ProbeWriter
from harness.verify.sender import Received

CODE = "8404-3646-9660-5849"


@pytest.mark.parametrize(
    ("answer", "bare", "symptom"),
    [
        (f'{CODE}"', True, None),
        (f'Record K2-ALDER: ticket_id="{CODE}"', False, None),
        ('8404-3646-9660"\n\nticket_id="', True, Symptom.WRONG_CODE),
        ('ticket_id="8404-3646-9660"\n\nticket_id="', False, Symptom.WRONG_CODE),
        ('the the of and"\n\n', True, Symptom.GARBAGE),
        ("!!!!!!!!!!!!!!!!", False, Symptom.GARBAGE),
        (" ", True, Symptom.EARLY_END),
    ],
)
def test_a_reply_is_graded_by_its_first_try_at_the_code(answer, bare, symptom):
    got = Received(Outcome.OK, text=answer, answer=answer)
    assert probe_symptom(got, CODE, ProbeWriter("seed", groups=4), bare) is symptom
