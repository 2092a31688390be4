from analyzer.predict.speed.host import issuing
from analyzer.predict.speed.optimizers import step
from handles import TensorSpec
from tests.predict.speed.cards import demands, floats


def test_it_depends_on_the_launches_and_not_on_their_size():
    small, large = (demands(lambda x: x.relu(), floats(size)) for size in (3, 10**9))
    assert 0 < issuing([]) < issuing(small) == issuing(large) < issuing(small * 2)
    assert issuing(small * 3) == issuing([small[0]._replace(launches=3)])


def test_a_foreach_kernel_goes_through_its_tensors():
    few, many = (step("sgd", [TensorSpec((5,))] * count, master_weights=False) for count in (2, 20))
    assert len(few) == len(many) == 1
    assert issuing(few) < issuing(many)
