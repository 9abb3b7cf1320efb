"""All that a stream says, in a form that does not depend on how it was cut into messages."""

from ftcluster.v1 import inference_pb2 as pb


def joined(responses):
    """One GenerateResponse, with whole outputs in the order of their index."""
    whole, outputs = pb.GenerateResponse(), {}
    for response in responses:
        for piece in response.outputs:
            output = outputs.setdefault(piece.index, pb.Output())
            assert not output.finish_reason, "an output went on after its end"
            text, reasoning = output.text + piece.text, output.reasoning + piece.reasoning
            output.MergeFrom(piece)
            output.text, output.reasoning = text, reasoning
        whole.MergeFrom(response)
    whole.ClearField("outputs")
    whole.outputs.extend(outputs[index] for index in sorted(outputs))
    whole.usage.cached_tokens = 0  # it depends on what came before
    return whole
