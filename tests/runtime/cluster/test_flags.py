"""The cluster's flags and files, as far as they go without starting Ray."""

import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from precast.cli.main import main
from precast.compiler.plan.ray_files import ray_files
from precast.runtime.executor.placement import split_layers
from precast.runtime.plan.calls import CallList
from precast.runtime.plan.folder import Plan

FORMAT_1 = Path(__file__).parents[2] / "fixtures/plan-format-1"


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def never_start_ray(monkeypatch):
    monkeypatch.setattr("precast.runtime.cluster.api.running_ray", lambda _: pytest.fail("Ray would have started"))


@pytest.mark.parametrize("command", [["serve", "--port", "0"], ["run", "-p", "Hi"]], ids=["serve", "run"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((["--replicas", x], "a range such as 1:8") for x in ("0", "two", "3:2", "0:4", "1:", "1.5", "", "9" * 30)),
        (["--stages", "0"], "--stages must be a whole number of 1 or more"),
        (["--stages", "3"], "at most 2 stages"),
        (["--stages", "2", "--gpu-layers", "1"], "exclude each other"),
        (["--replicas", "2", "--threads", "0"], "threads must be"),
        (["--ray-address", "ray://head:10001"], "Run Precast on one of the nodes"),
    ],
)
def test_a_wrong_flag_is_refused_before_ray_starts(tiny_plan, capsys, command, flags, message):
    assert message in refusal(capsys, *command, tiny_plan(), *flags)


def test_only_a_language_model_of_today_s_format_has_stages(encoder_plan, capsys):
    assert "Lower it again" in refusal(capsys, "serve", FORMAT_1, "--port", 0, "--stages", 2)
    assert "embed" in refusal(capsys, "serve", encoder_plan("bert"), "--port", 0, "--stages", 2)


def test_without_ray_the_flags_name_the_install_command_and_all_else_works(tiny_plan):
    script = "import sys; sys.modules['ray'] = None; from precast.cli.main import main\n"
    script += (
        "print([main([*sys.argv[1:], *x.split()]) for x in ('--replicas 2', '--stages 2', '--ray-address auto', '')])"
    )
    command = [sys.executable, "-c", script, "run", tiny_plan(), "Hi", "--max-tokens", "1", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stdout.endswith("[2, 2, 2, 0]\n") and ended.stderr.count("pip install '.[ray]'") == 3


def test_stages_hold_every_layer_once_and_never_part_layers_that_share_state(hybrid_plan):
    plan = Plan(hybrid_plan)
    calls = CallList.of(plan, plan.choose_target())
    for count in range(1, len(calls.cuts) + 2):
        ranges = split_layers(plan, count)
        assert [layer for own in ranges for layer in own] == list(range(len(calls.layers)))
        assert len(ranges) == count and all(own.start in calls.cuts for own in ranges[1:])


def test_the_last_stage_has_fewer_layers_since_it_has_the_head(smol_plan):
    assert split_layers(Plan(smol_plan("int4")), 2) == [range(21), range(21, 30)]


@pytest.fixture
def files(tiny_plan):
    return {name: yaml.safe_load(text) for name, text in ray_files(Plan(tiny_plan())).items() if name.endswith(".yaml")}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of Ray's use of pydantic
def test_the_serve_config_fits_ray_s_schema_and_is_the_one_in_the_manifest(files):
    from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

    config = files["serve.yaml"]
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert config.keys() <= ServeDeploySchema.model_fields.keys()  # the schema lets a misspelled key pass
    assert config["applications"][0].keys() <= ServeApplicationSchema.model_fields.keys()
    assert application.args["flags"][-2:] == ["--target", "cpu"]
    assert yaml.safe_load(files["rayservice.yaml"]["spec"]["serveConfigV2"]) == config


def closed(schema):
    """Return a schema that refuses the fields that Kubernetes would silently drop."""
    if not isinstance(schema, dict):
        return schema
    own = {
        key: {x: closed(y) for x, y in value.items()} if key == "properties" else closed(value)
        for key, value in schema.items()
    }
    return {"additionalProperties": False, **own} if "properties" in own else own


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayservices.yaml")
def test_the_manifest_fits_kuberay_s_schema(files):
    versions = yaml.load(Path(os.environ["KUBERAY_CRD"]).read_text(), yaml.CSafeLoader)["spec"]["versions"]
    (schema,) = (closed(version["schema"]["openAPIV3Schema"]) for version in versions if version["name"] == "v1")
    jsonschema.validate(manifest := files["rayservice.yaml"], schema)
    manifest["spec"]["rayClusterConfig"]["headGroupSpec"]["rayStartParam"] = {}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema)
