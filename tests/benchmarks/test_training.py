from benchmarks import training


def test_the_training_benchmark_sees_each_update():
    case = training.Case(vocabulary=50, tokens=64, updates=1)
    assert training.measure(case, {"ours": training.OURS})["ours"].words_per_second > 0
