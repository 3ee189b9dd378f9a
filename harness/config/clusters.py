"""The [slurm] and [kubernetes] tables of harness.toml."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from harness.config.fields import Table, Text, Word, Words

Minutes = Annotated[int, Field(ge=1)]

# The harness sets these, and could not run a job whose options changed them.
_OUR_SBATCH_OPTIONS = {
    "--nodes",
    "-N",
    "--ntasks",
    "-n",
    "--ntasks-per-node",
    "--array",
    "-a",
    "--job-name",
    "-J",
    "--wrap",
    "--wait",
    "-W",
    "--clusters",
    "-M",
    "--test-only",
}


class _PodPart(BaseModel):
    """A part of a pod's template. Keys that the harness does not read may hold anything."""

    model_config = ConfigDict(defer_build=True)


class _Named(_PodPart):
    name: str


class _Container(_Named):
    volume_mounts: list[_Named] = Field(default=[], alias="volumeMounts")


class _Metadata(_PodPart):
    labels: dict[str, str] = {}


class _PodSpec(_PodPart):
    # An empty list would replace ours.
    containers: list[_Container] = Field(default=[], min_length=1)
    volumes: list[_Named] = Field(default=[], min_length=1)
    affinity: dict[str, dict[str, JsonValue]] = {}


class _PodTemplate(_PodPart):
    metadata: _Metadata | None = None
    spec: _PodSpec | None = None


class Cluster(Table):
    queue_timeout_minutes: Minutes = Field(
        default=12 * 60, description="How long a job may wait in the cluster's queue."
    )


class Slurm(Cluster):
    partition: Text | None = Field(default=None, description="By default the site's.")
    gpu_partition: Text | None = Field(
        default=None, description="The partition for jobs with GPUs. By default `partition`."
    )
    account: Text | None = Field(default=None, description="The account to charge.")
    constraint: Text | None = Field(default=None, description="Features that nodes must have.")
    gpu_constraint: Text | None = Field(
        default=None, description="The constraint for jobs with GPUs. By default `constraint`."
    )
    gpu_type: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = Field(
        default=None, description="The type of GPU to ask for, as `sinfo --format=%G` names it."
    )
    time_limit_minutes: Minutes | None = Field(
        default=None,
        description="Each job's time limit. By default 60, or three times the job's last duration "
        "if that is longer, but no more than the partition allows.",
    )
    options: Words = Field(
        default=[], description="More options for sbatch. They win over the harness's own."
    )
    containers: Literal["pyxis", "apptainer"] | None = Field(
        default=None, description="What runs images on the nodes. By default cells are virtualenvs."
    )
    scratch: Annotated[str, Field(pattern=r"^/[^\x00]*$")] = Field(
        default="/tmp",
        description="A folder of which each node has its own. A job's files are copied there.",
    )

    @model_validator(mode="after")
    def _has_no_reserved_option(self) -> "Slurm":
        for word in self.options:
            name = word.partition("=")[0] if word.startswith("--") else word[:2]
            if name in _OUR_SBATCH_OPTIONS:
                raise ValueError(f"`options` cannot have {name}, which the harness decides")
        return self

    @model_validator(mode="after")
    def _can_bind_scratch(self) -> "Slurm":
        if self.containers and {",", ":"} & set(self.scratch):
            raise ValueError("`scratch` cannot have a comma or a colon, since containers bind it")
        return self


class Kubernetes(Cluster):
    context: Text | None = Field(
        default=None, description="The kubeconfig's context to use. By default its current one."
    )
    namespace: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")] | None = Field(
        default=None, description="By default that of the context or the service account."
    )
    node_selector: dict[Text, Word] = Field(default={}, description="Labels that nodes must have.")
    tolerations: list[dict[Text, Word | int]] = Field(
        default=[], description="Tolerations for every pod, as Kubernetes takes them."
    )
    labels: dict[Text, Word] = Field(
        default={}, description="Labels for every Job and pod, such as Kueue's queue name."
    )
    gpu_resource: Text = Field(
        default="nvidia.com/gpu", description="The resource by which a pod asks for GPUs."
    )
    pod_template_patch: dict[Literal["metadata", "spec"], dict[Text, JsonValue]] = Field(
        default={},
        description="Merged into each Job's pod template. Entries of a list are matched by `name`.",
    )
    cuda_cache_claim: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{0,252}$")] | None = Field(
        default=None,
        description="A PersistentVolumeClaim that keeps the kernels that CUDA compiles.",
    )
    repair_seconds: Annotated[int, Field(ge=5)] = Field(
        default=15 * 60,
        description="How long a job waits for a node that fits it to join or come back, or for a "
        "pull that has failed to succeed.",
    )
    reconnect_seconds: Annotated[int, Field(ge=5)] = Field(
        default=60,
        description="How long the harness and its pods wait for each other when the API server "
        "cannot be reached.",
    )

    @model_validator(mode="after")
    def _can_be_merged(self) -> "Kubernetes":
        """Check the parts that the harness itself reads. The API server checks the others."""
        try:
            _PodTemplate.model_validate(self.pod_template_patch)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            if first["type"] == "missing":
                why = "is missing"
            else:
                why = "is not as a pod's template has it"
            raise ValueError(f"`pod_template_patch.{place}` {why}") from None
        return self
