// Only linked against, never loaded: see ../CMakeLists.txt.
void dlopen(void) {}
void dlerror(void) {}
void dlvsym(void) {}
