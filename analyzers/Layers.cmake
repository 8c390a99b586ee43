# What each part of the analysis may include. Only the importers in sources/ know a file format, and no rule sees another.
set(plain "tracer/values/ tracer/format/text.hpp tracer/format/hash.hpp tracer/format/results.hpp analyzers/model/")
set(judging "${plain} analyzers/knowledge/activities.hpp analyzers/knowledge/installed_code.hpp analyzers/knowledge/launchers.hpp analyzers/knowledge/purposes.hpp analyzers/knowledge/toolkits.hpp analyzers/knowledge/xids.hpp analyzers/describe/")
set(layers
    "analyzers/model/: ${plain}"
    "analyzers/knowledge/: ${plain}"
    "analyzers/describe/: ${judging}"
    "analyzers/sources/: ${plain} analyzers/describe/words.hpp analyzers/knowledge/ tracer/format/ tracer/reader/ tracer/inspect/kernel_log.hpp nlohmann/"
    "analyzers/blame/: ${judging} analyzers/knowledge/knowledge.hpp"
    "analyzers/profile/: ${judging}"
    "analyzers/compare/: ${judging} analyzers/profile/"
    "analyzers/rules/: ${judging} analyzers/blame/ analyzers/profile/"
    "analyzers/check/: ${judging}"
    "analyzers/diagnose: ${judging} analyzers/blame/ analyzers/rules/rule.hpp analyzers/rules/printed_errors.hpp")
