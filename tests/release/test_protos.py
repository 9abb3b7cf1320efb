"""Whatever the release's public protos said, today's still say."""

import subprocess
import sys
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet

PUBLIC = ["v1/inference.proto", "v1/admin.proto", "triton/triton.proto"]


def declarations(tree, output):
    """Every message, field, enum value and method, by its file and full name."""
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{tree / 'proto'}", f"-o{output}"]
    subprocess.run([*command, *(f"ftcluster/{name}" for name in PUBLIC)], check=True)
    found = {}

    def add_enums(scope, enums):
        for enum in enums:
            found.update({f"{scope}.{enum.name}.{v.name}": v.number for v in enum.value})

    def add_messages(scope, messages):
        for message in messages:
            name = f"{scope}.{message.name}"
            found[name] = str(message.options)
            for field in message.field:
                in_oneof = field.HasField("oneof_index")
                oneof = message.oneof_decl[field.oneof_index].name if in_oneof else None
                field.ClearField("oneof_index")  # it moves when another oneof is added
                found[f"{name}.{field.name}"] = str(field), oneof
            add_enums(name, message.enum_type)
            add_messages(name, message.nested_type)

    for file in FileDescriptorSet.FromString(output.read_bytes()).file:
        scope = f"{file.name}:{file.package}"
        found[scope] = str(file.options)
        add_enums(scope, file.enum_type)
        add_messages(scope, file.message_type)
        for service in file.service:
            found.update({f"{scope}.{service.name}.{m.name}": str(m) for m in service.method})
    return found


def test_no_field_value_or_method_has_changed(release, tmp_path):
    then = declarations(release, tmp_path / "then")
    now = declarations(Path(__file__).parents[2], tmp_path / "now")
    assert "ftcluster/v1/inference.proto:ftcluster.v1.GenerateRequest.prompt" in then
    assert {name: now.get(name) for name in then} == then
