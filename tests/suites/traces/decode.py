"""Usage: decode.py FILE... Prints each span of these OTLP requests as a line of JSON."""

import json
import sys
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status


def plain(value):
    kind = value.WhichOneof("value")
    return [plain(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def members(attributes):
    return {attribute.key: plain(attribute.value) for attribute in attributes}


for path in sys.argv[1:]:
    request = ExportTraceServiceRequest.FromString(Path(path).read_bytes())
    size = request.ByteSize()
    request.DiscardUnknownFields()
    assert request.ByteSize() == size, "a field is not OTLP's"
    for group in request.resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            assert (len(span.trace_id), len(span.span_id)) == (16, 8), span
            assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano, span
            described = {
                "name": span.name,
                "trace": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parent": span.parent_span_id.hex(),
                "kind": Span.SpanKind.Name(span.kind),
                "times": [span.start_time_unix_nano, span.end_time_unix_nano],
                "status": Status.StatusCode.Name(span.status.code),
                "message": span.status.message,
                "resource": members(group.resource.attributes),
            }
            print(json.dumps(described | members(span.attributes)))
