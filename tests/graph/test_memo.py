from concurrent.futures import ThreadPoolExecutor

import onnx_ir as ir
import pytest

from seamline.graph.memo import PerTensor


def test_threads_share_the_work_and_none_is_done_twice():
    tensors, done = [ir.tensor([number]) for number in range(200)], []

    def work(tensor):
        done.append(number := tensor.numpy().item())
        return number

    memo = PerTensor(work)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: list(map(memo, tensors)), range(4)))
    assert results == [list(range(200))] * 4
    assert sorted(done) == list(range(200))


def test_a_new_tensor_at_a_dead_ones_address_gets_its_own_result():
    memo = PerTensor(lambda tensor: tensor.numpy().item())
    assert [memo(ir.tensor([number])) for number in range(50)] == list(range(50))


def test_a_failure_is_tried_again():
    divisors = iter([0, 2])
    memo, tensor = PerTensor(lambda _: 6 // next(divisors)), ir.tensor([1])
    with pytest.raises(ZeroDivisionError):
        memo(tensor)
    assert memo(tensor) == 3
