/* Counts the primes below a limit, and writes them to /out/primes.txt. */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    long limit = argc == 2 ? atol(argv[1]) : 0;
    if (limit < 2) {
        fputs("usage: primes LIMIT, where LIMIT is at least 2\n", stderr);
        return 2;
    }
    char *composite = calloc(limit, 1);
    FILE *primes = fopen("/out/primes.txt", "w");
    if (!composite || !primes) {
        perror("primes");
        return 1;
    }
    long count = 0;
    for (long n = 2; n < limit; n++) {
        if (composite[n])
            continue;
        count++;
        fprintf(primes, "%ld\n", n);
        for (long long multiple = (long long)n * n; multiple < limit; multiple += n)
            composite[multiple] = 1;
    }
    printf("%ld primes below %ld\n", count, limit);
    return fclose(primes) != 0;
}
