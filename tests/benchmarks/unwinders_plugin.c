// Built twice, with frames of different sizes at the same addresses.
int call_back(int (*function)(void)) {
  volatile char frame[FRAME_BYTES];
  frame[0] = 0;
  return function() + frame[0];
}
