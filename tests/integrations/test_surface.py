from tests.released.surface import names_in


def test_the_callbacks_take_what_they_were_released_with():
    assert [line for line in names_in("stepscope.callbacks") if line.count(".") == 2] == [
        "stepscope.callbacks.Keras(target=None, **options)",
        "stepscope.callbacks.Lightning(target=None, **options)",
        "stepscope.callbacks.Transformers(target=None, **options)",
        "stepscope.callbacks.XGBoost(target=None, *, data=None, every=10, save=None, **options)",
    ]
