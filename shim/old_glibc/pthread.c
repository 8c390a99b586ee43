// Only linked against, never loaded: see ../CMakeLists.txt.
void pthread_key_create(void) {}
void pthread_setspecific(void) {}
void pthread_create(void) {}
void pthread_detach(void) {}
void pthread_join(void) {}
