// Handles every signal that can be caught, and prints its number and its sigqueue value.
// With an argument, it first moves to a process group of its own, as timeout(1) does.
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void print_signal(int number, siginfo_t* info, void* context) {
  (void)context;
  // The main program is in pause(), so nothing that it does is interrupted.
  dprintf(STDOUT_FILENO, "%d %d\n", number, info->si_code == SI_QUEUE ? info->si_value.sival_int : 0);
}

int main(int count, char** arguments) {
  (void)arguments;
  if (count > 1) setpgid(0, 0);
  struct sigaction action = {.sa_sigaction = print_signal, .sa_flags = SA_SIGINFO};
  sigfillset(&action.sa_mask);
  sigprocmask(SIG_BLOCK, &action.sa_mask, NULL);
  for (int number = 1; number <= SIGRTMAX; ++number) sigaction(number, &action, NULL);
  dprintf(STDOUT_FILENO, "pid %d\n", getpid());
  sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL);
  for (;;) pause();
}
