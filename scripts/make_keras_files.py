"""Saves small models with an old release of Keras, and what that release computes from them.

The tests of the Keras importer read the results. Run it once in each of these environments:

    keras 1.2.2, theano 0.9, Python 3.7    KERAS_BACKEND=theano python make_keras_files.py FOLDER
    keras 2.2.4, theano 1.0, Python 3.7    KERAS_BACKEND=theano python make_keras_files.py FOLDER
    tensorflow 2.15                        python make_keras_files.py FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers as L

FOLDER = Path(sys.argv[1])
RANDOM = np.random.RandomState(0)
IMAGES = RANDOM.randn(3, 3, 12, 11).astype("float32")


def save(model, *names, channels_first=False):
    for weight in model.weights:
        value = keras.backend.get_value(weight)
        is_positive = any(word in weight.name for word in ("var", "std", "gamma"))
        low, high = (0.5, 1.5) if is_positive else (-0.3, 0.3)
        if value.dtype.kind == "f":
            keras.backend.set_value(weight, RANDOM.uniform(low, high, value.shape).astype("f"))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()  # it works from a copy of its weights
    scores = model.predict(IMAGES if channels_first else IMAGES.transpose(0, 2, 3, 1))
    for name in names:
        if name.endswith("weights.h5"):
            model.save_weights(str(FOLDER / name))
        else:
            model.save(str(FOLDER / name))
        np.save(str(FOLDER / f"{name}.npy"), scores)


def keras_1():
    first = {"dim_ordering": "th"}
    layers = [
        L.Convolution2D(4, 3, 3, activation="relu", input_shape=(3, 12, 11), **first),
        L.MaxPooling2D(**first),
        L.Dropout(0.25),
        L.Flatten(),
        L.Dense(5, activation="softmax"),
    ]
    names = ("1-theano-sequential.h5", "1-theano-weights.h5")
    save(keras.models.Sequential(layers), *names, channels_first=True)

    same = {"border_mode": "same", "dim_ordering": "tf"}
    image = L.Input((12, 11, 3))
    x = L.ZeroPadding2D((1, 2), dim_ordering="tf")(image)
    x = L.BatchNormalization()(L.Convolution2D(3, 3, 3, subsample=(2, 2), bias=False, **same)(x))
    x = L.merge([x, L.Convolution2D(3, 2, 2, activation="hard_sigmoid", **same)(x)], mode="sum")
    pools = [L.MaxPooling2D((3, 3), (2, 2), **same)(x), L.AveragePooling2D((2, 2), **same)(x)]
    x = L.LeakyReLU(0.1)(L.merge(pools, mode="concat", concat_axis=1))
    save(keras.models.Model(image, L.Dense(5)(L.Flatten()(x))), "1-theano-functional.h5")


def block():
    x = L.Input((12, 11, 3))
    y = L.BatchNormalization()(L.Conv2D(3, 3, padding="same", trainable=False)(x))
    y = L.BatchNormalization()(L.Conv2D(3, 3, padding="same")(y))
    return keras.Model(x, L.Add()([x, y]))


def nested():
    image, inner, shared = L.Input((12, 11, 3)), block(), L.Conv2D(3, 1, activation="hard_sigmoid")
    x = shared(inner(shared(inner(image))))
    x = L.SeparableConv2D(3, 3, padding="same")(L.DepthwiseConv2D(3, depth_multiplier=2)(x))
    x = L.AveragePooling2D(3, 2, "same")(L.Conv2D(4, 3, strides=2, padding="same")(x))
    head = keras.Sequential([L.Flatten(), L.Dense(5, activation="softmax")])
    return keras.Model(image, head(x))


def operations():
    image = L.Input((12, 11, 3))
    x = keras.applications.resnet.preprocess_input(image * 50) / 100
    x = L.Conv2D(3, 3)(keras.applications.mobilenet_v2.preprocess_input(x * 100))
    x = x * L.ReLU(6.0)(x + 3.0) * (1 / 6) + (2.0 - x) / [1.0, 2.0, 3.0]
    return image, x[:, 1:-1, ::2]


def later_operations(x):
    import tensorflow as tf

    x = tf.concat([tf.nn.relu(x), tf.clip_by_value(x, -1, 1)], axis=2)
    x = tf.transpose(x, [0, 2, 1, 3]) - tf.reduce_mean(x, axis=[1, 2], keepdims=True)
    return tf.reshape(tf.cast(x, tf.float32), [-1, 240])


def keras_2():
    import tensorflow as tf

    save(nested(), "2-nested.h5", "2-nested.keras")
    layers = [
        L.RandomFlip(),
        L.RandomCrop(8, 10),
        L.Resizing(11, 7, "nearest"),
        L.Rescaling(0.5, 1),
        L.Normalization(),
        L.Conv2D(4, 3, activation=tf.nn.swish),
        L.AveragePooling2D(2, 1, "same"),
        L.BatchNormalization(renorm=True),
        L.Flatten(),
        L.Dense(5, activation=tf.nn.softmax),
    ]
    model = keras.Sequential(layers)
    model.build((None, 12, 11, 3))
    save(model, "2-sequential.h5", "2-sequential.keras")

    image, x = operations()
    x = L.Lambda(
        lambda xs, scale: xs[0] + xs[1] * scale, arguments={"scale": 0.1}, name="block8_1"
    )([x, L.Dense(3)(x)])
    save(keras.Model(image, L.Dense(5)(later_operations(x))), "2-operations.h5")
    x = L.Conv2D(3, (5, 7))(image / 2 - 1)
    save(keras.Model(image, L.Dense(5)(later_operations(x))), "2-operations.keras")

    tf.compat.v1.disable_eager_execution()  # operations are then saved as by TensorFlow 2.0 to 2.3
    image, x = operations()
    save(keras.Model(image, L.Dense(5)(L.Flatten()(x))), "2-operators.h5")


np.save(str(FOLDER / "images.npy"), IMAGES)
if keras.backend.backend() == "tensorflow":
    keras_2()
elif keras.__version__.startswith("1"):
    keras_1()
else:
    save(nested(), "2-theano-nested.h5")
