# The shim's folders from the bottom up. Each may include only from those before it.
set(below "tracer/arch/ tracer/values/ tracer/format/ tracer/inspect/ tracer/writer/ tracer/copy/copier")
set(layers "")
foreach(folder base loader cpython recording stacks process python call cuda nccl graphs cupti nvtx api hooks inject)
  list(APPEND layers "shim/${folder}/: ${below}")
  string(APPEND below " shim/${folder}/")
endforeach()
