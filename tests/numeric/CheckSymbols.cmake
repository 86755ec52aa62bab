# Fails if OBJECT, built for instruction set SET, offers the linker a function from outside that set's namespace.
# The linker might choose that copy for everyone, and an older processor would then meet an illegal instruction.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(LENGTH ${SET} length)
set(namespace "5tutti4simd${length}${SET}")
if(NOT symbols MATCHES "${namespace}15kInstructionSet")
  message(FATAL_ERROR "${OBJECT} does not define the table of ${SET}")
endif()
string(REGEX MATCHALL " [TW] _Z[^\n]*" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "_ZNK?${namespace}")
if(functions)
  message(FATAL_ERROR "Functions built for ${SET} are shared with other code: ${functions}")
endif()
