"""Exports small models from Keras and scikit-learn into a folder, with a request for each.

TensorFlow needs other versions of many packages, so this runs in an environment of its own.
"""

import sys
from pathlib import Path

import numpy as np

RANDOM = np.random.default_rng(0)


def from_keras():
    import tensorflow as tf
    import tf2onnx
    import tf_keras as keras

    def crops(x):
        boxes = tf.sigmoid(
            tf.reshape(keras.layers.Dense(12)(tf.reduce_mean(x, [0, 1, 2])[None]), [3, 4])
        )
        return keras.layers.Conv2D(8, 3)(tf.image.crop_and_resize(x, boxes, [0, 0, 0], [7, 7]))

    layers, series, picture = keras.layers, (None, 16), (32, 32, 3)
    networks = {
        "lstm": (series, lambda x: layers.Dense(8)(layers.LSTM(32, return_sequences=True)(x))),
        "gru": (series, lambda x: layers.Dense(8)(layers.Bidirectional(layers.GRU(32))(x))),
        "rnn": (series, lambda x: layers.Dense(8)(layers.SimpleRNN(32, return_sequences=True)(x))),
        "conv-lstm": ((None, 8, 8, 3), lambda x: layers.ConvLSTM2D(8, 3, return_sequences=True)(x)),
        "attention": (series, lambda x: layers.MultiHeadAttention(2, 16)(x, x)),
        "mobilenet": (picture, keras.applications.MobileNetV3Small(picture, weights=None)),
        "crops": (picture, lambda x: crops(layers.Conv2D(8, 3)(x))),
    }
    for name, (shape, network) in networks.items():
        x = keras.Input(shape, name="x")
        model, signature = keras.Model(x, network(x)), [tf.TensorSpec((None, *shape), name="x")]
        proto, _ = tf2onnx.convert.from_function(tf.function(model), signature, opset=17)
        yield f"keras-{name}", proto, [2, *(size or 12 for size in shape)]


def from_scikit_learn():
    from skl2onnx import to_onnx
    from sklearn import cluster, decomposition, impute, linear_model, neural_network, svm
    from sklearn import preprocessing as prepare
    from sklearn.pipeline import make_pipeline

    x = RANDOM.standard_normal((90, 16), np.float32)
    labels = x[:, :3].argmax(1)
    pipelines = {
        "mlp": (impute.SimpleImputer(), prepare.StandardScaler(), neural_network.MLPClassifier()),
        "logistic": (prepare.RobustScaler(), linear_model.LogisticRegression()),
        "ridge": (prepare.Normalizer(), decomposition.PCA(8), linear_model.Ridge()),
        "linear-svr": (prepare.Binarizer(), svm.LinearSVR()),
        "svr": (prepare.MinMaxScaler(), svm.SVR()),
        "k-means": (prepare.MaxAbsScaler(), cluster.KMeans(3)),
    }
    for name, steps in pipelines.items():
        pipeline = make_pipeline(*steps).fit(x, labels)
        options = {id(steps[-1]): {"zipmap": False}} if name in ("mlp", "logistic") else None
        yield f"sklearn-{name}", to_onnx(pipeline, x[:1], options=options, target_opset=17), [8, 16]


if __name__ == "__main__":
    for name, proto, shape in (*from_scikit_learn(), *from_keras()):
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        request = {proto.graph.input[0].name: RANDOM.standard_normal(shape, np.float32)}
        np.savez(folder / "request.npz", **request)
