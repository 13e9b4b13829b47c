import pickle
import random

import faiss
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from threadpoolctl import threadpool_info

from hetmvc import InputError, Views
from hetmvc.evaluation import draw_mask


def test_fitted_rows_and_new_samples_get_their_class(fitted, blobs):
    views, _, truth = blobs(seed=1)
    assert_array_equal(fitted.transduction_, truth)
    assert_array_equal(fitted.predict(views), truth)
    assert fitted.n_unlabelled_ == 45


def test_the_opinion_is_consistent(fitted, blobs):
    views = blobs(seed=1)[0]
    opinion = fitted.predict_opinion(views)
    assert_array_equal(opinion.probability, fitted.predict_proba(views))
    assert_allclose(opinion.probability.sum(1), 1, atol=1e-6)
    assert_allclose(opinion.uncertainty, 3 / (opinion.evidence + 1).sum(1), atol=1e-6)
    assert (opinion.evidence >= 0).all() and ((opinion.discount >= 0) & (opinion.discount <= 1)).all()
    assert opinion.relations[:2] == ("v0", "v1")


def test_a_prediction_depends_on_no_other_row_no_order_and_no_earlier_call(fitted, blobs):
    views = Views(blobs(seed=1)[0], draw_mask(90, 2, 0.3))
    together = fitted.predict_opinion(views)
    fitted.predict({name: x * 100 for name, x in blobs(seed=2)[0].items()})
    assert_array_equal(fitted.predict_proba(views), together.probability)
    latent = fitted.transform(views)
    for rows in ([0], [5], [80, 3, 3], np.arange(90)[::-1], np.random.default_rng(0).permutation(90)):
        alone = fitted.predict_opinion(views[rows])
        assert_array_equal(fitted.predict(views[rows]), together.prediction[rows])
        assert_allclose(fitted.transform(views[rows]), latent[rows], atol=1e-4)
        assert_allclose(alone.probability, together.probability[rows], atol=1e-4)
        assert_allclose(alone.uncertainty, together.uncertainty[rows], atol=1e-4)


def test_no_rows_give_no_predictions(fitted, blobs):
    views = {name: x[:0] for name, x in blobs()[0].items()}
    assert fitted.predict(views).shape == (0,)
    assert fitted.predict_proba(views).shape == fitted.predict_set(views).shape == (0, 3)


def test_a_new_sample_without_a_view_gets_the_vacuous_opinion(fitted, blobs):
    opinion = fitted.predict_opinion(blobs(2)[0], mask=[[0, 0], [1, 1]])
    assert opinion.uncertainty[0] == 1 > opinion.uncertainty[1]
    assert_allclose(opinion.probability[0], 1 / 3)
    assert fitted.predict_set(opinion)[0].all()


def test_a_view_left_out_is_missing(fitted, blobs):
    views = blobs(seed=1)[0]
    masked = fitted.predict_proba(views, mask=np.tile([False, True], (90, 1)))
    assert_array_equal(fitted.predict_proba({"v1": views["v1"]}), masked)


def test_hidden_rows_never_change_an_output(make, blobs):
    (views, y, _), mask = blobs(), draw_mask(90, 2, 0.3)
    other = [
        np.where(kept[:, None], x, fill) for x, kept, fill in zip(views.values(), mask.T, (np.inf, -1e9), strict=True)
    ]
    first, second = make().fit(list(views.values()), y, mask=mask), make().fit(other, y, mask=mask)
    assert_array_equal(first.opinion_.evidence, second.opinion_.evidence)
    assert_array_equal(first.predict_proba(list(views.values()), mask=mask), second.predict_proba(other, mask=mask))


def test_random_state_repeats_a_fit(make, fitted, blobs):
    assert_array_equal(make().fit(*blobs()[:2]).opinion_.evidence, fitted.opinion_.evidence)
    assert (make(random_state=1).fit(*blobs()[:2]).opinion_.evidence != fitted.opinion_.evidence).any()


@pytest.mark.parametrize("seed", [0, None])
def test_the_callers_arrays_random_states_and_threads_are_untouched(make, blobs, seed):
    (views, y, _), mask = blobs(), draw_mask(90, 2, 0.3)
    views["v0"][3, 1] = np.nan
    views["v1"] = sp.csr_matrix(np.abs(views["v1"]))

    def state():
        randomness = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        threads = torch.get_num_threads(), faiss.omp_get_max_threads(), {p["num_threads"] for p in threadpool_info()}
        return pickle.dumps((views["v0"], views["v1"].data, y, mask, randomness, threads, torch.is_grad_enabled()))

    before = state()
    make(random_state=seed).fit(views, y, mask=mask).predict(views, mask=mask)
    assert state() == before


def test_shuffled_labels_give_chance_accuracy(make, blobs):
    views, y, truth = blobs(600, classes=20)
    y[:300] = np.random.default_rng(0).permutation(y[:300])
    assert (make().fit(views, y).transduction_ == truth)[300:].mean() < 0.2


def test_shuffling_the_rows_keeps_the_accuracy(make):
    rng, truth = np.random.default_rng(0), np.repeat([0, 1, 2], 150)  # sorted by class, and full of ties
    views = Views([(np.eye(3)[truth] + rng.normal(0, 0.5, (450, 3))).round() for _ in range(2)])
    y = np.where(np.arange(450) % 3, -1, truth)
    ordered, shuffled = (
        (make().fit(views[rows], y[rows]).transduction_ == truth[rows])[y[rows] < 0].mean()
        for rows in (np.arange(450), rng.permutation(450))
    )
    assert ordered > 0.8 and abs(ordered - shuffled) < 0.04


def test_tables_and_string_labels_align_by_id(make, blobs):
    views, _, truth = blobs()
    ids = [f"p{row}" for row in range(90)]
    names = pd.Series(np.array(["a", "b", "c"])[truth], ids)
    tables = {"v0": pd.DataFrame(views["v0"], ids)[10:], "v1": pd.DataFrame(views["v1"], ids)[:80][::-1]}
    model = make().fit(tables, names[::2], groups=pd.Series(np.arange(90) // 4, ids))
    assert model.transduction_.tolist() == names[model.ids_].tolist()
    assert model.score(tables, names) == 1


def test_minus_one_can_be_a_class(make, blobs):
    views, y, truth = blobs()
    model = make().fit(views, truth - 1, labelled=y >= 0)
    assert model.classes_.tolist() == [-1, 0, 1]
    assert model.score(views, np.full(90, -1)) == pytest.approx(1 / 3)


def test_score_ignores_unlabelled_rows_and_refuses_labels_of_another_type(fitted, blobs):
    views, y, truth = blobs(seed=1)
    y[:9] = (y[:9] + 1) % 3
    assert fitted.score(views, y) == pytest.approx(36 / 45)
    with pytest.raises(InputError, match="same type as in fit"):
        fitted.score(views, truth.astype(str))


def test_score_weighs_rows(fitted, blobs):
    views, _, truth = blobs(3, seed=1)
    assert fitted.score(views, [0, 1, 0], [1, 2, 5]) == 3 / 8
    for weights in ([0, 0, 0], [1, -1, 1], [1, np.nan, 1]):
        with pytest.raises(InputError, match="sample_weight"):
            fitted.score(views, truth, weights)


def test_fit_reports_the_number_of_unlabelled_rows(make, blobs, capsys):
    make(verbose=True).fit(*blobs()[:2])
    assert "45 of 90 samples are unlabelled" in capsys.readouterr().err


def test_scikit_learn_cross_validates_views(make, blobs):
    views, _, truth = blobs()
    assert cross_val_score(make(), Views(views), truth, cv=2, error_score="raise").tolist() == [1, 1]


def test_a_pickled_classifier_predicts_the_same(fitted, blobs):
    views = blobs(seed=1)[0]
    expected = fitted.predict_proba(views)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(views), expected)


def test_predict_needs_a_fit(make, blobs):
    with pytest.raises(NotFittedError):
        make().predict(blobs()[0])
