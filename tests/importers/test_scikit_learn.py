"""skl2onnx's default exports. The oracles are scikit-learn, and onnxruntime on the file itself."""

import warnings

import numpy as np
import pandas as pd
import pytest

import starreach as sr
from tests.importers.oracles import run

skl2onnx = pytest.importorskip("skl2onnx")

from sklearn import linear_model, preprocessing  # noqa: E402
from sklearn.base import clone  # noqa: E402
from sklearn.compose import make_column_transformer  # noqa: E402
from sklearn.decomposition import PCA  # noqa: E402
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # noqa: E402
from sklearn.ensemble import RandomForestClassifier  # noqa: E402
from sklearn.impute import SimpleImputer  # noqa: E402
from sklearn.neural_network import MLPClassifier, MLPRegressor  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.svm import LinearSVR  # noqa: E402

RNG = np.random.default_rng(0)
KINDS = np.arange(90) % 3
X = (50 + 4 * np.eye(3, 4)[KINDS] + RNG.normal(size=(90, 4))).astype(np.float32)
LABELS = {
    "numbers": np.array([30, 10, 20])[KINDS],
    "from 1": KINDS + 1,
    "signed": KINDS - 1,
    "words": np.array(["worn", "good", "Broken"])[KINDS],
    "two": KINDS % 2,
    "two words": np.array(["yes", "no"])[KINDS % 2],
}
MLP = {"hidden_layer_sizes": (6,), "solver": "lbfgs", "max_iter": 30, "random_state": 0}
CLASSIFIERS = {
    "logistic": linear_model.LogisticRegression(),
    "ridge": linear_model.RidgeClassifier(),
    "hinge": linear_model.SGDClassifier(random_state=0),
    "log loss": linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0),
    "lda": LinearDiscriminantAnalysis(),
    "mlp": MLPClassifier(**MLP),
}
SCALER = preprocessing.StandardScaler()
REGRESSORS = {
    "standard": [SCALER, linear_model.LinearRegression()],
    "min-max": [preprocessing.MinMaxScaler(clip=True), linear_model.Ridge()],
    "robust": [preprocessing.RobustScaler(), linear_model.Lasso(0.01)],
    "max-abs": [preprocessing.MaxAbsScaler(), LinearSVR(random_state=0)],
    "pca": [SCALER, PCA(3, whiten=True), MLPRegressor(**MLP)],
    "imputer": [SimpleImputer(), linear_model.BayesianRidge()],
    "binarizer": [preprocessing.Binarizer(threshold=52), linear_model.Ridge()],
    "columns": [
        make_column_transformer((SCALER, [2, 0]), remainder="passthrough"),
        linear_model.Ridge(),
    ],
    **{
        n: [preprocessing.Normalizer(n), linear_model.LinearRegression()]
        for n in ("l1", "l2", "max")
    },
}


def exported(steps, y, x=X):
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(*map(clone, steps)).fit(x, y)
        return pipeline, skl2onnx.to_onnx(pipeline, x[:1])


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_is_verified_with_its_own_labels(name, labels):
    pipeline, proto = exported([SCALER, CLASSIFIERS[name]], LABELS[labels])
    model, answers = sr.load_model(proto), pipeline.predict(X)
    assert model.class_names == tuple(map(str, pipeline.classes_))
    assert list(run(proto, X)) == list(answers)
    assert list(pipeline.classes_[model.evaluate(X).argmax(axis=1)]) == list(answers)
    report = sr.verify(
        model, sr.Dataset(X[:2], answers[:2]), [sr.Linf(1e-3), sr.Linf(6)], timeout=60
    )
    for row in report.rows:
        assert row.verdict == ("verified" if row.eps < 1 else "falsified")
        if row.verdict == "falsified":
            x = report.counterexample(row).reshape(1, -1)
            assert run(proto, x.astype(np.float32))[0] != answers[row.sample]


@pytest.mark.parametrize("labels", ["words", "two"])
@pytest.mark.parametrize("name", ["logistic", "log loss", "mlp"])
def test_the_dictionaries_of_probabilities_are_read_as_arrays(name, labels):
    pipeline, proto = exported([SCALER, CLASSIFIERS[name]], LABELS[labels])
    model = sr.load_model(proto, output="output_probability")
    np.testing.assert_allclose(model.evaluate(X), pipeline.predict_proba(X), atol=2e-4)
    assert model.class_names == tuple(map(str, pipeline.classes_))
    [row] = sr.verify(model, sr.Dataset(X[:1]), sr.Linf(1e-3), tolerance=0.1, timeout=60).rows
    assert row.verdict == "verified"


@pytest.mark.parametrize("name", REGRESSORS)
def test_a_regressor_is_bounded_in_the_units_of_its_data(name):
    pipeline, proto = exported(REGRESSORS[name], X[:, 0] - X[:, 1])
    model = sr.load_model(proto)
    np.testing.assert_allclose(model.evaluate(X).ravel(), pipeline.predict(X), atol=1e-3)
    lower, upper = sr.reach(model, sr.Linf(0.1).star(X[:1]), "star").bounds()
    y = pipeline.predict(X[0] + 0.099 * RNG.choice([-1, 1], (64, 4)))
    assert lower.item() - 1e-4 <= y.min()
    assert y.max() <= upper.item() + 1e-4
    assert (upper - lower).item() <= 2 * np.ptp(y) + 1e-4


@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_an_export_in_float64(name):
    pipeline, proto = exported([SCALER, CLASSIFIERS[name]], LABELS["words"], X.astype(float))
    scores = sr.load_model(proto).evaluate(X)
    assert list(pipeline.classes_[scores.argmax(axis=1)]) == list(pipeline.predict(X))


def test_the_small_pipeline_has_ten_proofs(evidence):
    files = (evidence / "cases" / "sklearn-pipeline" / name for name in ("model.onnx", "data.npz"))
    rows = sr.verify(*files, sr.Linf(0.001), timeout=60).rows
    assert [row.verdict for row in rows] == ["verified"] * 10


@pytest.mark.parametrize("labels", ["numbers", "words"])
def test_a_forest_is_run_on_a_table_of_features(labels):
    pipeline, proto = exported([RandomForestClassifier(5, random_state=0)], LABELS[labels])
    with pytest.raises(sr.UnsupportedError, match='with `output="output_probability"`'):
        sr.load_model(proto)
    model = sr.load_model(proto, output="output_probability")
    frame = pd.DataFrame(X[:3], columns=list("abcd")).assign(label=pipeline.predict(X[:3]))
    report = sr.verify(model, frame, sr.Linf(6), method="test")
    assert [row.verdict for row in report.rows] == ["falsified"] * 3
    for row in report.rows:
        x = report.counterexample(row).reshape(1, -1)
        assert pipeline.predict(x)[0] != frame.label[row.sample]
