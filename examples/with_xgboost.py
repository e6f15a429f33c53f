"""Record XGBoost, then read back which features mattered."""

import numpy as np
import xgboost

import stepscope

features = np.random.default_rng(0).normal(size=(2000, 5))
labels = features[:, 0] + features[:, 1] ** 2 > 1
train = xgboost.DMatrix(features[:1500], labels[:1500])
valid = xgboost.DMatrix(features[1500:], labels[1500:])

callback = stepscope.callbacks.XGBoost("runs/xgboost", data=valid)
evals = [(train, "train"), (valid, "valid")]
xgboost.train({"objective": "binary:logistic"}, train, 20, evals=evals, callbacks=[callback])

print(stepscope.load("runs/xgboost").tensor("shap/mean_abs", step=19))
