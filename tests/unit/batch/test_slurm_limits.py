"""Which of Slurm's pending jobs can never start. The lab tests those of its own partitions."""

import pytest

from vclust.batch.slurm.request.limits import obstacle
from vclust.batch.slurm.states import limit_of
from vclust.model.request import Request

SMALL = {"PartitionName": "small", "State": "UP", "TotalNodes": "3", "TotalCPUs": "24"}
SMALL |= {"MinNodes": "0", "MaxNodes": "2", "MaxTime": "00:30:00"}
PARTITIONS = [
    SMALL,
    SMALL | {"PartitionName": "big", "TotalNodes": "90", "MinNodes": "4", "MaxNodes": "UNLIMITED"},
    SMALL | {"PartitionName": "off", "State": "DOWN"},
]
JOB = {"Reason": "PartitionConfig", "Partition": "small", "NumNodes": "1", "NumCPUs": "1"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"NumNodes": "3-3"}, "it needs 3 nodes, and the partition small allows 2"),
        ({"NumNodes": "2-2", "Partition": "big"}, "takes only jobs of 4 nodes or more"),
        ({"TimeLimit": "01:00:00", "TimeMin": "N/A"}, "1:00:00, and the partition small allows"),
        ({"Reason": "QOSMaxWallDurationPerJobLimit"}, "QOSMaxWallDurationPerJobLimit"),
        ({"Reason": "AssocMaxNodePerJobLimit"}, "AssocMaxNodePerJobLimit"),
        ({"QOS": "long", "NumNodes": "4-4"}, "it needs 4 nodes, and the partition small has 3"),
        ({"QOS": "long", "Reason": "PartitionTimeLimit", "TimeLimit": "2-0"}, "allows 30:00"),
        ({"Reason": "DependencyNeverSatisfied"}, "depends on"),
    ],
)
def test_a_job_past_a_limit_is_told_which(fields, cause):
    assert cause in obstacle(JOB | fields, PARTITIONS)


@pytest.mark.parametrize(
    "fields",
    [
        {"Reason": "PartitionNodeLimit", "NumNodes": "2-2"},  # its nodes are down
        {"NumNodes": "2-9"},
        {"NumNodes": "9-9", "Partition": "small,big"},
        {"NumNodes": "9-9", "Partition": "off"},
        {"NumNodes": "9-9", "Partition": "private"},
        {"NumNodes": "9-9", "FedViableSiblings": "near,far"},
        {"NumNodes": "9-9", "Reason": "JobHeldUser"},
        {"TimeLimit": "01:00:00", "TimeMin": "00:10:00"},
        {"TimeLimit": "Partition_Limit"},
        {"Reason": "QOSMaxCpuPerUserLimit"},
        {"Reason": "QOSMaxCpuPerJobLimit"},  # only big nodes are free
        {"Reason": "QOSMaxNodePerJobLimit", "Partition": "small,big"},
        {"Reason": "QOSMaxNodePerJobLimit", "QOS": "short,long"},
        {"Reason": "PartitionNodeLimit", "QOS": "long", "TimeLimit": "2-0", "NumNodes": "3-3"},
    ],
)
def test_a_job_that_may_yet_start_is_left_to_wait(fields):
    assert obstacle(JOB | fields, PARTITIONS) == ""


def test_a_year_is_a_limit_only_if_it_was_asked_for():
    year = 365 * 86400
    asked = ({}, {"time_limit": 0}, {"time_limit": year}, {"directives": ("--time=365-0",)})
    assert [limit_of(year, Request("host", **it)) for it in asked] == [None, None, year, year]
    assert limit_of(1800, Request("host")) == 1800
