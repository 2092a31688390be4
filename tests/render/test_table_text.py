import copy
import json
import pickle

import torch

from analyzer.render.table_text import TableText

PLAIN = "a  <b>\n'1'  & é层"


def test_it_stays_a_string():
    text = TableText(PLAIN)
    assert {text: 1}[PLAIN] == 1 and json.dumps(text) == json.dumps(PLAIN)
    assert copy.copy(text) == copy.deepcopy(text) == f"{text}" == PLAIN
    assert type(str(text)) is str


def test_its_pickle_does_not_need_the_package():
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        pickled = pickle.dumps(TableText(PLAIN), protocol)
        assert pickle.loads(pickled) == PLAIN and b"analyzer" not in pickled


def test_a_checkpoint_that_holds_one_loads_as_weights_only(tmp_path):
    torch.save({"cost": TableText(PLAIN)}, tmp_path / "checkpoint.pt")
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True) == {"cost": PLAIN}
