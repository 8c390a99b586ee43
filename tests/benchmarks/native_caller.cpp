// Runs the loops of calls.cpp with no interpreter in the process.
extern "C" int run_benchmarks(int count, char** arguments);

int main(int count, char** arguments) { return run_benchmarks(count, arguments); }
