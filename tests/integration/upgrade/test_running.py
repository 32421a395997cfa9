"""A job that release 0.1.0 has started lives through the upgrade."""


def test_its_job_is_left_alone(imaged, old):
    old("vclust alloc -d host")
    imaged.sh("vclust gc")
    assert imaged.job("1")["state"] == "running"
    old("vclust cancel 1")
    assert imaged.job("1")["state"] == "cancelled"
