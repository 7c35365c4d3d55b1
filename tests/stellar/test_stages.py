import numpy as np

from emucal.stellar.stages import register, resample

TIME = np.linspace(0, 1, 120)


def test_corners_meet_and_each_run_keeps_its_order():
    peaks = np.linspace(0.3, 0.7, 9)
    curves = np.array([[np.interp(TIME, [0, peak, 1], [0, 1, 0])] for peak in peaks])
    index = register(peaks[:, None], curves)
    matched = resample(curves, index)[:, 0]
    assert np.ptp(matched.argmax(axis=1)) < np.ptp(curves[:, 0].argmax(axis=1)) / 10
    assert (np.diff(index) >= 0).all()
    back = [np.interp(np.arange(120), *own) for own in zip(index, matched, strict=True)]
    np.testing.assert_allclose(back, curves[:, 0], atol=0.015)
